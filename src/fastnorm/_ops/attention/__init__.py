"""out = softmax(scale * q @ k.T + mask) @ v, a block of keys at a time, so that memory is linear in the length."""
