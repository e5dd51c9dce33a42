"""Stands in for an app and its users. Each asks `production` one question and rates the reply.

They give a thumb up if the reply calls them "sailor", as Mara does.
"""

import json
from collections import Counter
from pathlib import Path

import paddock

lines = Path("held-out.jsonl").read_text().splitlines()
questions = [json.loads(line)["prompt"] for line in lines]
thumbs = Counter()

with paddock.Client() as client:
    for number, question in enumerate(4 * questions):
        user = f"user-{number}"  # in a canary, this name decides which model answers
        history = [{"sender": "user", "message": question}]
        reply = client.character_chat({"chat_history": history, "user": user}, model="production")
        liked = "sailor" in reply.model_output.lower()
        client.give_feedback("production", liked, reply_id=reply.id, user_id=user)
        thumbs[reply.submission_id, liked] += 1

for model in sorted({model for model, _ in thumbs}):
    print(f"{model}: {thumbs[model, True]} up, {thumbs[model, False]} down")
