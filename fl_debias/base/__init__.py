"""What every layer uses: errors, types of settings, seeds, storage and tensors."""
