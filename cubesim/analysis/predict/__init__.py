"""What error an operator will have on the NPU."""
