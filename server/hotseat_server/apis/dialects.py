"""The API dialects that the server speaks."""

from hotseat_server.apis.anthropic.dialect import ANTHROPIC
from hotseat_server.apis.kobold.dialect import KOBOLD
from hotseat_server.apis.openai.dialect import OPENAI
from hotseat_server.apis.rerank.dialect import RERANK

DIALECTS = (OPENAI, ANTHROPIC, KOBOLD, RERANK)
