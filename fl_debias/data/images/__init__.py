"""Image files of every kind, from their bytes to values between black and white."""
