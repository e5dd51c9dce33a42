import psutil
import pytest

from paddock.errors import InvalidRequestError
from paddock.text import renderer as renderer_module
from paddock.text.renderer import Renderer

DOUBLING = (
    "{% set n = namespace(x=START) %}{% for i in range(80) %}{% set n.x = STEP %}{% endfor %}"
)
NESTED_LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"


def doubling(start, step):
    return DOUBLING.replace("START", start).replace("STEP", step)


@pytest.fixture
def renderer(own_template_processes, monkeypatch):
    monkeypatch.setattr(renderer_module, "CPU_SECONDS", 0.5)
    monkeypatch.setattr(renderer_module, "MEMORY_BYTES", 96 * 2**20)
    renderer = Renderer()
    yield renderer
    renderer.close()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ missing.field }}", "'missing' is undefined"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (NESTED_LOOPS.replace("BODY", ""), "seconds"),
        (NESTED_LOOPS.replace("BODY", "some text " * 20), "wrote more than"),
        ("{{ 9 ** (9 ** 9) }}", "seconds"),
        ("{{ 'x' * 10 ** 9 }}", "memory"),
        ("{{ 'x' | center(10 ** 9) }}", "memory"),
        ("{{ '%1000000000s' % 'x' }}", "memory"),
        (doubling("'x'", "n.x ~ n.x"), "memory"),
        (doubling("[1]", "[n.x, n.x]") + "{{ n.x }}", "seconds|memory"),
    ],
)
def test_a_failing_template_gives_its_cause_and_harms_no_other(renderer, source, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        renderer.render(source, {})
    assert renderer.render("{{ a }}", {"a": "fine"}) == "fine"


def test_output_may_grow_with_the_input(renderer):
    text = "long " * 400_000
    assert renderer.render("{{ text }}", {"text": text}) == text


def started_by(action):
    before = set(psutil.Process().children())
    action()
    [process] = set(psutil.Process().children()) - before
    return process


def test_a_worker_that_was_killed_is_replaced(renderer):
    started_by(lambda: renderer.render("first", {})).kill()
    assert renderer.render("second", {}) == "second"


def test_closing_ends_the_worker(renderer):
    worker = started_by(lambda: renderer.render("first", {}))
    renderer.close()
    assert not worker.is_running()
