"""The style sheet, legend and script of `explain`'s HTML page."""

STYLE = """
:root { color-scheme: light dark; --rule: #8884; --faint: #888; --picked: #f5c21140;
  --input: #3b82d6; --output: #2f9e62; --temporary: #999; --copy: #d9482f; --call: #d9992f; --kernel: #8a63d2 }
body { margin: 0; height: 100vh; display: grid; grid-template: auto minmax(0, 1fr) / minmax(0, 1fr) minmax(0, 2fr);
  font: 13px/1.5 system-ui, sans-serif }
header { grid-column: 1 / 3; padding: 10px 16px; border-bottom: 1px solid var(--rule) }
header p { margin: 0; color: var(--faint) }
h1 { margin: 0; font-size: 17px }
h2 { margin: 18px 0 6px; font-size: 14px }
h3 { margin: 14px 0 2px; font-size: 13px }
aside, main { overflow: auto; padding: 0 16px 24px }
aside { border-right: 1px solid var(--rule) }
aside h2 { overflow-wrap: anywhere }
aside div, pre, td { font: 12px/1.7 ui-monospace, "DejaVu Sans Mono", monospace }
aside div { white-space: pre; color: var(--faint); min-width: max-content }
aside div[id] { color: inherit; cursor: pointer }
aside i { display: inline-block; width: 3em; font-style: normal; color: var(--faint); user-select: none }
aside div + .gap { margin-top: 4px; border-top: 1px dashed var(--rule) }
table { border-collapse: collapse }
th { text-align: left; font-weight: normal; color: var(--faint) }
th, td { padding: 1px 12px 1px 0; vertical-align: top }
td { border-top: 1px solid var(--rule); white-space: nowrap }
td:last-child, .what, .where { white-space: normal }
tr[data-lines] { cursor: pointer }
.picked { background: var(--picked) }
.number, .where, .call { color: var(--faint) }
.what { overflow-wrap: anywhere; min-width: 22em; max-width: 44em }
pre { margin: 4px 0; padding: 8px; max-height: 30em; overflow: auto; background: #8881; cursor: text }
b { padding: 0 5px; border-radius: 3px; font-weight: normal; color: white; white-space: nowrap }
.inplace { background: var(--output) }
.copied { background: var(--copy) }
.times { background: var(--faint) }
section:not(:has(:checked)) .repeat, section:has(:checked) .times { display: none }
label, summary { cursor: pointer }
.advice td { border: 0; color: var(--output) }
.chart { width: 100%; margin-bottom: 4px }
.chart td { vertical-align: middle }
.chart small { display: block; font-size: 11px; line-height: 1.4; color: var(--faint) }
.chart .label { width: 48%; white-space: normal; overflow-wrap: anywhere }
.chart .time { width: 26% } .chart .rate { width: 10% }
.chart .figure { text-align: right; white-space: nowrap }
.meter div { height: 14px; min-width: 1px; border-radius: 2px; background: currentColor }
.of-kernel { color: var(--kernel) } .of-call { color: var(--call) } .of-copy { color: var(--copy) }
.of-rate { color: var(--output); background: var(--rule); border-radius: 2px } .of-rate div { height: 7px }
.copy, .note { color: var(--copy) }
.input { color: var(--input) } .output { color: var(--output) } .temporary { color: var(--temporary) }
.lanes { position: relative; padding: 0 }
.lanes span { position: absolute; top: -1px; bottom: 0; width: 10px;
  background: color-mix(in srgb, currentColor 30%, transparent) }
.lanes .first { top: 2px; border-radius: 5px 5px 0 0 }
.lanes .last { bottom: 2px; border-bottom-left-radius: 5px; border-bottom-right-radius: 5px }
.lanes .read::after, .lanes .write::after { content: ""; position: absolute; top: 7px; left: 1px; width: 8px;
  height: 8px; box-sizing: border-box; border: 1.5px solid; border-radius: 50% }
.lanes .first::after { top: 4px }
.lanes .write::after { background: currentColor }
@media (max-width: 900px) {
  body { height: auto; grid-template: none / minmax(0, 1fr) }
  header { grid-column: auto }
  aside { order: 1; border-right: 0 }
  .chart tr { display: grid; grid-template-columns: 1fr 5em 2.5em 5.5em 3.5em; align-items: center }
  .chart tr:first-child, .chart .rate { display: none }
  .chart td { border: 0; padding-right: 4px }
  .chart .label { grid-column: 1 / -1; width: auto; border-top: 1px solid var(--rule) }
  .chart .time { width: auto }
}
"""

LEGEND = """<p>Click a line or a step to see what belongs to it, and a kernel for its code. Point at a bar for its
buffer: <span class=input>input</span>, <span class=output>output or saved</span>,
<span class=temporary>temporary</span>; &#9679; written, &#9675; read.</p>"""

SCRIPT = """
document.addEventListener("click", ({ target }) => {
  const row = target.closest("tr[data-lines]"), line = target.closest("aside div[id]");
  if (!row && !line) return;
  const others = row
    ? row.dataset.lines.split(" ").map(id => document.getElementById(id)).filter(Boolean)
    : [...document.querySelectorAll(`tr[data-lines~="${line.id}"]`)];
  for (const each of document.querySelectorAll(".picked")) each.classList.remove("picked");
  for (const each of [row || line, ...others]) each.classList.add("picked");
  others[0]?.scrollIntoView({ block: "nearest", inline: "start" });
});
"""
