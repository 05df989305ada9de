"""Where mutsafe may differ from eager although aot_eager does not, and why."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Excepted:
    cases: str  # A pattern for the start of "operator dtype variant".
    aspect: str
    reason: str


EXCEPTIONS = (
    Excepted(
        r"(_foreach_)?(clamp|clamp_min|clamp_max|maximum|minimum|max\.binary|min\.binary) ",
        "signed zeros",
        "Between 0 and -0, eager's vector code picks the second operand and its scalar code the first.",
    ),
    Excepted(
        r"(_foreach_)?pow float16 ",
        "signed zeros",
        "The power 0.5 is a square root, as it is in eager for every other dtype, and the root of -0 is -0.",
    ),
    Excepted(
        r"nn\.functional\.softshrink \w+ (?!special_gradient \[grid)",
        "signed zeros",
        "For a small negative number, eager's vector code gives 0. Its scalar code, at a tensor's end, gives -0.",
    ),
    Excepted(
        r"(fmod|remainder|__rmod__) ",
        "finite for non-finite",
        "Eager's vector code gives NaN where the quotient overflows. Its scalar code gives this exact remainder.",
    ),
    Excepted(
        r"(nn\.functional\.(hardswish|hardtanh|relu6|\w+shrink|[cs]?elu)|logit) \w+ special_gradient \[\d",
        "gradient at NaN",
        "Eager's scalar code, which takes a tensor's last few elements, differs there from its vector code.",
    ),
    Excepted(
        r"(var_mean|std_mean|\S*(batch|group|layer|instance)_norm)\S* \w+ special",
        "kind of non-finite",
        "Given an infinity, whether a mean or a normalised value is NaN or infinite depends on the order of "
        "operations. Eager updates its means one element at a time, and folds them into the bias.",
    ),
    Excepted(
        r"\S*(group|layer)_norm \w+ huge",
        "finite for non-finite",
        "The variance overflows float32. Eager's pairwise update then makes NaN of it, and here it stays infinite.",
    ),
    *(
        Excepted(
            r"torch\.ops\.aten\._scaled_dot_product_flash_attention_for_cpu \w+ (strided|gradient)",
            aspect,
            "Eager's kernel takes the last stride to be 1, and otherwise returns memory that it never wrote.",
        )
        for aspect in ("values", "finite for non-finite", "non-finite for finite", "kind of non-finite")
    ),
    *(
        Excepted(
            r"(_foreach_)?(addcmul|lerp) \w+ special",
            aspect,
            "Eager's build contracts the product and the sum, so near the largest float its product does not overflow.",
        )
        for aspect in ("non-finite for finite", "kind of non-finite")
    ),
    Excepted(
        r"normal\.in_place ",
        "uncompiled",
        "Eager draws other numbers for a tensor with gaps than for a copy of it. The graph runs uncompiled and warns.",
    ),
    Excepted(
        r"nn\.functional\.dropout3d \w+ in_place",
        "uncompiled",
        "It reshapes an unbatched input in place, and back. The graph runs uncompiled and warns.",
    ),
    Excepted(
        r"(linalg\.matrix_rank\S*|native_batch_norm|_native_batch_norm_legit|svd) \w+ out",
        "uncompiled",
        "Torch's trace loses a write, or reshapes an `out` in place. The graph runs uncompiled and warns.",
    ),
    Excepted(
        r"as_strided",
        "uncompiled",
        "The sample addresses storage outside its tensor's elements. The graph runs uncompiled and warns.",
    ),
)

# Simulated PTX computes as a GPU does, and is compared with eager on a CPU.
WHEN_SIMULATED = (
    Excepted(
        r"(pow|__rpow__) float32 special",
        "finite for non-finite",
        "Where the power is exactly 2**128, libdevice's is one unit in the last place lower, and so is finite.",
    ),
)


def reason_for(case, fault, triton_mode):
    listed = EXCEPTIONS + WHEN_SIMULATED if triton_mode == "simulated" else EXCEPTIONS
    matches = (each for each in listed if each.aspect == fault.aspect and re.match(each.cases, case.name))
    return next((each.reason for each in matches), None)
