"""The names and limits of a token shard, which its writer and its readers share."""

VERSION = 1
VERSION_ATTRIBUTE = "format_version"  # on the root; a file without it is a legacy one

SEQUENCES = "sequences"  # all token ids, end to end
SEQUENCE_OFFSETS = "sequence_offsets"  # each instance's half-open range in them
SEGMENT_A_LENGTHS = "segment_a_lengths"  # where token type 1 begins
MASKED_LM_POSITIONS = "masked_lm_positions"  # within the instance
MASKED_LM_LABEL_IDS = "masked_lm_label_ids"  # the original ids there
MASKED_LM_OFFSETS = "masked_lm_offsets"  # each instance's range in those two

DATASETS = (
    SEQUENCES,
    SEQUENCE_OFFSETS,
    SEGMENT_A_LENGTHS,
    MASKED_LM_POSITIONS,
    MASKED_LM_LABEL_IDS,
    MASKED_LM_OFFSETS,
)

MAX_ID = 2**31 - 1  # a device holds ids as int32
