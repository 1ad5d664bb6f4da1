"""Whether a converted model is right: its outputs, the inputs that its file is right for, and the module at fault."""
