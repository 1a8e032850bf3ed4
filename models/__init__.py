"""One file for each model: tensors in, tensors out. A file that defines `SPEC` is offered as `--model`."""
