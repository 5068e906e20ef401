"""What the tests share: tiny models, data, a pool of real ranks, and independent references."""

import pytest

pytest.register_assert_rewrite("support.runs", "support.attention", "support.ffmpeg")
