"""The loss, the optimizers, the step, and its spread over devices."""
