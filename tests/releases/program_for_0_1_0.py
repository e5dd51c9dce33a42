"""A program that was written for 0.1.0. It makes every call that that version's client has.

It takes the address of a server on 0.1.0's stored home, an admin's key and a checkpoint's folder.
"""

import sys
from pathlib import Path

import paddock

Q8, Q4 = "tiny-q8_v1", "tiny-q4_v1"
SHORT = {"best_of": 1, "max_input_tokens": 96, "max_output_tokens": 4}


def refused(error, call, *arguments):
    try:
        call(*arguments)
    except error:
        return True
    return False


def ask(client):
    assert client.health().model.id == client.model().root == Q8
    assert {Q8, Q4, "adas-best"} <= {card.id for card in client.models()}
    assert "".join(client.chat("Hello", max_tokens=8, temperature=0))
    conversation, pieces = paddock.Conversation(bot_name="Mara").followed_by("user", "Hello"), []
    reply = client.character_chat(
        conversation, seed=0, include_candidates=True, on_text=pieces.append
    )
    assert (reply.model_output, len(reply.candidates)) == ("".join(pieces), 2)
    assert "yes" in client.decide("It rains.", "Is it wet?", ["yes", "no"]).model_dump_json()
    question = {"id": "wet", "question": "Is it wet?", "options": ["yes", "no"]}
    assert "wet" in client.decide_shared("It rains.", [question]).model_dump_json()
    assert refused(paddock.errors.ModelNotFoundError, client.model, "nobody")


def vote(client):
    votes = len(list(client.battles()))
    result = client.vote(client.battle("Hello", pair=(Q8, Q4)).battle_id, "left")
    assert {result.left_model, result.right_model} == {Q8, Q4}
    assert len(list(client.battles())) == votes + 1
    for source in ("people", "judge"):
        assert Q8 in {row.submission_id for row in client.leaderboard(source=source).rows}
    client.give_feedback("adas-best", True, "Lovely", reply="Come in.")
    assert "Lovely" in client.feedback(Q4).model_dump_json()


def ship(client, checkpoint):
    id = client.submit(checkpoint, model_name="new", generation_params=SHORT)
    assert client.wait(id).quantization == "q8"
    assert client.promote("newest", id).aliases == ("newest",)
    client.remove_alias("newest")
    assert client.evaluate(id, tasks=["profile"]).submission_id == id
    assert client.stop_evaluation(id).submission_id == id
    assert client.deactivate(id).status == "inactive"
    assert client.redeploy(id).status == "deployed"
    assert client.wait(client.resubmit(id)).submission_id == "new_v2"
    assert client.submission(client.submit_blend([id, "new_v2"])).submission_type == "blend"
    assert {id, "new_v2"} <= {each.submission_id for each in client.submissions(search="new")}
    assert client.teardown("new_v2").status == "torndown"


def main(url, key, checkpoint):
    with paddock.Client(url, key) as admin:
        new = admin.create_key("grace", max_submissions=4)
        with paddock.Client(url, new.key) as developer:
            ask(developer)
            vote(admin)
            ship(developer, Path(checkpoint))
            assert refused(paddock.errors.ForbiddenError, developer.pin, Q4)
            assert admin.revoke_key(new.key_id).revoked
            assert refused(paddock.errors.UnauthorizedError, developer.models)
        *_, newest = admin.keys()
        assert newest.key_id == new.key_id
        assert (admin.pin(Q4).pinned, admin.unpin(Q4).pinned) == (True, False)
        assert Q8 in admin.cluster().model_dump_json()
    print(Path(paddock.__file__).parent)


if __name__ == "__main__":
    main(*sys.argv[1:])
