"""Answers a question from a few notes, with the three models of rag.yaml.

pip install langchain-openai numpy
hotseat serve -f examples/rag.yaml
python examples/rag.py "When does the library close on Sundays?"
"""

import os
import sys

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

SERVER = {
    "base_url": os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    "api_key": os.environ.get("OPENAI_API_KEY", "none"),
}
NOTES = [
    "The library opens at 9 am on weekdays.",
    "On Sundays the library closes at 4 pm.",
    "The swimming pool is closed on Sundays.",
    "Books can be borrowed for three weeks.",
    "The cafe sells soup and sandwiches.",
    "Parking is free after 6 pm.",
]

question = sys.argv[1]
# With that check on, LangChain would send the token ids of OpenAI's models.
embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **SERVER)
chat = ChatOpenAI(model="chat", temperature=0, max_tokens=40, **SERVER)

found = [each.page_content for each in InMemoryVectorStore.from_texts(NOTES, embeddings).similarity_search(question)]

# OpenAI's client has no method for this route, but can post to it.
body = {"model": "rerank", "query": question, "documents": found, "top_n": 1}
(best,) = chat.root_client.post("/rerank", body=body, cast_to=object)["results"]
note = found[best["index"]]
print(f"Source ({best['relevance_score']:.2f}): {note}")

print("Answer:", chat.invoke(f"{note}\n\nAnswer from that text. {question}").content)
