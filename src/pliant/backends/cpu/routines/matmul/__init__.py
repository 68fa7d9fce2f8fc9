"""Matrix products: of one size in `batched`, and of many in `ragged`. Convolution uses their `tiles` too."""
