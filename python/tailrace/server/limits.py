"""What one client may ask of the server. docs/limits.md states each figure."""

HEAD_BYTES = 2**16
BODY_BYTES = 64 * 2**20
BODY_VALUES = 2**21  # Parsed, a value takes far more memory than its few bytes.
SILENCE_SECONDS = 60  # For a head to arrive, and between the parts of a body.
ALL_BODIES_BYTES = 2**30
CHOICES = 128
PROMPTS = 2048  # Prompts times choices, in one request.
FANNED_TOKENS = 2**24  # Prompt tokens times choices.
MESSAGES = 16384
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 1024
LISTED_TOKENS = 16384  # In `logit_bias` or `stop_token_ids`.
TOP_LOGPROBS = 64
LOGPROBS = 2**22  # In all of a request's replies, were each to run to its limit.
CHARACTERS_PER_TOKEN = 64  # Text longer than this times the context is refused without being tokenised.
ENCODE_CHARACTERS = 2**22
LISTED_CHARACTERS = 2**24  # In a list of prompts.
IMAGE_REQUESTS = 128  # Those that hold decoded pixels; more wait.
SESSIONS = 4096
ALL_SESSIONS_BYTES = 2**29
SESSION_IDLE_SECONDS = 3600
