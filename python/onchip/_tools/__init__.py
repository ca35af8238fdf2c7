"""What the commands compute. Of all this, only `onchip.explain` is public."""
