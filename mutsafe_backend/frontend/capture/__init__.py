"""Stages 1 and 2: admit Dynamo's graph, and trace it into one pure joint graph."""
