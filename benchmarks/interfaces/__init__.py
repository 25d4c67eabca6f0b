"""Times each way to use `preempt` beside the framework's own way. Each `with_` module has both ways."""
