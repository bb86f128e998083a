"""The published counts and digests of the challenge's data."""

OFFICIAL_SHARD_TOKENS = 10**8
OFFICIAL_VAL_DOCUMENTS = 50_000
OFFICIAL_VAL_TOKENS = 62_021_846
OFFICIAL_VAL_BYTES = 151_080_891
OFFICIAL_MODEL_DIGEST = "4f5e8adb109c66b4"  # how the SHA-256 of fineweb_1024_bpe.model starts
OFFICIAL_OPENING_DIGEST = "f8086a5188033cce"  # and that of the first validation document
OFFICIAL_KNOWN_DOCUMENTS = 200  # the first so many are all that we have seen of the validation text
OFFICIAL_KNOWN_DIGEST = "405f75060a8161c10a4aa9324893a68dcf8459af21c75fe44f07748418a2dafa"
