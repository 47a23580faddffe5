"""Operations whose every output depends on the inputs at the same place."""
