"""Corrections to the generated tables, where one run on the CPU cannot tell the whole truth.

Each entry replaces a row, in the table's own format.
"""

OPERATIONS = {
    "Tensor.cpu": "view graph syncs",
    "Tensor.tolist": "python syncs",
    "Tensor.type": "view graph",  # without an argument it returns a name instead
    "Tensor.new_full": "new",
    "Tensor.xpu": "view graph",
    "Tensor.retain_grad": "nothing",
    "Tensor.record_stream": "nothing",
    "Tensor.register_hook": "nothing",
    "Tensor.requires_grad_": "in-place graph",
    "Tensor.detach_": "in-place",
    "torch.from_numpy": "view",
    "torch.where": "new graph",  # with one argument it is `nonzero`
    "torch.linspace": "new factory",
    "torch.logspace": "new factory",
    "torch.empty_strided": "new factory",
    # These update running statistics or weights beside returning a result.
    "torch.batch_norm": "new graph writes",
    "torch.instance_norm": "new graph writes",
    "torch.nn.functional.batch_norm": "new graph writes",
    "torch.nn.functional.instance_norm": "new graph writes",
    # Legacy constructors.
    "torch.Tensor": "new",
    "torch.FloatTensor": "new",
    "torch.DoubleTensor": "new",
    "torch.HalfTensor": "new",
    "torch.LongTensor": "new int",
    "torch.IntTensor": "new int",
    "torch.ShortTensor": "new int",
    "torch.CharTensor": "new int",
    "torch.ByteTensor": "new int",
    "torch.BoolTensor": "new bool",
    "torch.autograd.Variable": "view",
    "torch.nn.Parameter": "view",
    "torch.nn.utils.parameters_to_vector": "new graph",
    "torch.nn.utils.rnn.pad_sequence": "new graph",
}

LAYERS = {
    "torch.nn.RNNBase": "weights several",
    "torch.nn.Transformer": "weights mode",
    "torch.nn.TransformerDecoder": "weights mode",
    "torch.nn.TransformerEncoder": "weights mode",
    # Without `track_running_stats=True` these neither learn nor change with the mode.
    "torch.nn.LazyInstanceNorm1d": "weights",
    "torch.nn.LazyInstanceNorm2d": "weights",
    "torch.nn.LazyInstanceNorm3d": "weights",
    "torch.nn.AdaptiveLogSoftmaxWithLoss": "weights several",
    "torch.nn.parallel.DistributedDataParallel": "-",
}
