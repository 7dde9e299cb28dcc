"""torch.compile: what it traces, and where it gives up."""

from torchwise.spec.library import Library

COMPILE = "torch.compile"
WHOLE_GRAPH_KEYWORD = "fullgraph"
#: Calls that turn a tensor's value into Python's. Under `fullgraph=True` a single number is traced all the same.
SCALAR_METHODS, SCALAR_BUILTINS = ("item",), ("float", "int")
LIST_METHOD = "tolist"
#: With this setting they are traced without `fullgraph=True` too.
SCALAR_SETTING = "capture_scalar_outputs"
#: With this setting `print` is put off until the graph has run.
PRINT_SETTING = "reorderable_logging_functions"
#: The last names of the decorators that keep a function from being traced.
OPT_OUTS = ("disable", "allow_in_graph", "custom_op", "assume_constant_result", "nonstrict_trace")
#: Code that asks one of these knows that it is compiled.
PROBES = ("is_compiling", "is_dynamo_compiling", "is_torchdynamo_compiling", "is_exporting", "is_tracing")

LIBRARY = Library(results_to_keep={r"torch\.compile": "the original still runs uncompiled"})
