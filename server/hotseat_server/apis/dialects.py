"""The API dialects that the server speaks."""

from hotseat_server.apis.kobold.dialect import KOBOLD
from hotseat_server.apis.openai.dialect import OPENAI

DIALECTS = (OPENAI, KOBOLD)
