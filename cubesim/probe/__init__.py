"""The probe kit: inputs that reveal a device's adder, a runner that records its answers, and the fit of a model."""
