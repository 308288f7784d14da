"""Pure planning: from listings and footers to the bytes that a read needs."""
