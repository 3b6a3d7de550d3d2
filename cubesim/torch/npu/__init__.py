"""torch_npu without a card. `operators` has the npu_* operators, and `device.install` makes the "npu" device."""
