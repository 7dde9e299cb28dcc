"""Operations on tensors that raise or do nothing."""
