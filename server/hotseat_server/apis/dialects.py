"""The API dialects that the server speaks."""

from hotseat_server.apis.anthropic.dialect import ANTHROPIC
from hotseat_server.apis.kobold.dialect import KOBOLD
from hotseat_server.apis.openai.dialect import OPENAI
from hotseat_server.apis.rerank.dialect import RERANK
from hotseat_server.apis.responses.dialect import RESPONSES

DIALECTS = (OPENAI, RESPONSES, ANTHROPIC, KOBOLD, RERANK)
