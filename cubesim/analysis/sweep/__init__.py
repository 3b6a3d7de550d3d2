"""Many seeded cases, with results that survive an interruption."""
