"""The engine against plain hooks, one steering and one sequence at a time."""

from random import Random

import pytest
import torch

from steer_eval.engine.engine import Engine
from steer_eval.engine.limits import Limits
from steer_eval.engine.requests import Decoding, Generation, Likelihood
from steer_eval.harness.model import SteeredHF
from steer_eval.sae.source import open_saes
from steer_eval.steering.steering import Steering
from tests.models import ARCHITECTURES, LAYERS, WIDTH, tiny_model, tiny_tokenizer
from tests.reference import plain_greedy, plain_likelihood, random_steering, vector_steering
from tests.saes import tiny_sae_folder

ENDS = tuple(range(0, 256, 9))


@pytest.fixture(scope="module")
def saes(tmp_path_factory):
    source = open_saes(str(tiny_sae_folder(tmp_path_factory.mktemp("saes"), range(LAYERS), WIDTH)))
    return [source.load(layer) for layer in range(LAYERS)]


def random_requests(random):
    """Contexts that share prefixes or repeat, up to four times as long as Gemma 2's window here."""

    def tokens(low, high):
        return tuple(random.randrange(1, 40) for _ in range(random.randint(low, high)))

    stems = [tokens(1, 24) for _ in range(2)]
    contexts = [random.choice(stems)[: random.randint(1, 24)] + tokens(0, 8) for _ in range(5)]
    decoding = Decoding(max_new_tokens=10, eos=ENDS)
    requests = [Likelihood(c, tokens(1, 4), random.random() < 0.15) for c in contexts for _ in range(2)]
    requests += [Generation(context, decoding) for context in (*contexts[:3], contexts[0])]
    random.shuffle(requests)
    return requests


def assert_plain(model, steerings, requests, answers):
    for steering, row in zip(steerings, answers, strict=True):
        for request, answer in zip(requests, row, strict=True):
            if isinstance(request, Generation):
                decoding = request.decoding
                assert answer == plain_greedy(
                    model, steering, request.context, decoding.max_new_tokens, decoding.eos
                )
            else:
                value, greedy = plain_likelihood(
                    model, steering, request.context, request.continuation, request.all_generated
                )
                assert answer == (pytest.approx(value, abs=1e-3), greedy)


def computed(lm, steerings, requests):
    answers = [[None] * len(requests) for _ in steerings]

    def receive(batch):
        for steering, request, answer in batch:
            answers[steering][request] = answer

    lm.compute(steerings, requests, receive)
    return answers


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_steerings_on_any_requests_equal_plain_hooks(architecture, seed, saes):
    random, model = Random(f"{architecture}{seed}"), tiny_model(architecture)
    lm = SteeredHF(model, tokenizer=tiny_tokenizer())
    assert (lm.engine.probed.obstacle is None) == (architecture != "bloom")
    lm.engine.limits = Limits(
        random.choice([1, 40, 2000]), random.choice([1, 3, 64]), random.choice([2**15, 2**30])
    )
    steerings = [random_steering(random, model, saes) for _ in range(3)] + [None, vector_steering(LAYERS - 1)]
    requests = random_requests(random)
    assert_plain(model, steerings, requests, computed(lm, steerings, requests))

    # Again on a subset, which draws on the activations kept from above.
    steerings = [steering and steering.with_positions("all") for steering in steerings[1:]]
    requests = random.sample(requests, 5)
    assert_plain(model, steerings, requests, computed(lm, steerings, requests))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma3_text", {"sliding_window": 6, "head_dim": 8, "sliding_window_pattern": 2}),
        ("gpt_neox", {}),
        ("phi3", {}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": WIDTH}),
        ("mixtral", {"num_local_experts": 3}),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8, "sliding_window": 6}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_other_architectures_are_exact_by_either_route(architecture, settings):
    model = tiny_model(architecture, **settings)
    steerings = [vector_steering(1).with_positions("generated"), vector_steering(2, seed=1)]
    requests = random_requests(Random(0))
    assert_plain(
        model,
        steerings,
        requests,
        computed(SteeredHF(model, tokenizer=tiny_tokenizer()), steerings, requests),
    )


def test_sites_outside_the_blocks_are_exact():
    model, requests = tiny_model("llama"), random_requests(Random(1))
    steerings = [
        vector_steering("embed_tokens"),
        vector_steering("norm").with_positions("generated"),
        vector_steering(0),
    ]
    assert_plain(
        model,
        steerings,
        requests,
        computed(SteeredHF(model, tokenizer=tiny_tokenizer()), steerings, requests),
    )


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_long_inputs_with_a_long_shared_prefix(architecture):
    random, model = Random(2), tiny_model(architecture)
    prefix, other = (tuple(random.randrange(256) for _ in range(n)) for n in (300, 500))
    requests = [Likelihood(prefix + other[:n], (n % 7, 3)) for n in (0, 5, 150, 500)]
    requests += [
        Likelihood(other[:1], other[1:]),
        Generation(prefix, Decoding(3)),
        Generation((4,), Decoding(3)),
    ]
    steerings = [vector_steering(1), None]
    assert_plain(model, steerings, requests, Engine(model).run(steerings, requests))


def test_gradients_equal_those_of_a_plain_backward_pass():
    model, vector = tiny_model("llama"), torch.full((WIDTH,), 0.1, requires_grad=True)
    requests = [request for request in random_requests(Random(3)) if isinstance(request, Likelihood)]
    steering = Steering.from_vector(1, vector)
    values = Engine(model, limits=Limits(30, 4, 2**20)).differentiable_likelihoods(steering, requests)
    (found,) = torch.autograd.grad(values @ torch.arange(len(requests)).double(), vector)

    total = 0
    with model.model.layers[1].register_forward_hook(lambda _, args, output: output + vector):
        for weight, request in enumerate(requests):
            n = len(request.continuation)
            scores = model(torch.tensor([request.input.tokens])).logits[0, -n:].log_softmax(-1)
            total = total + weight * scores[range(n), list(request.continuation)].sum()
    torch.testing.assert_close(found, torch.autograd.grad(total, vector)[0], atol=1e-2, rtol=1e-3)


def test_a_peft_adapter_is_in_force():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        tiny_model("llama"), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    ).eval()
    engine, steerings, requests = Engine(model), [vector_steering(1), None], random_requests(Random(4))
    assert_plain(model, steerings, requests, engine.run(steerings, requests))
    with model.disable_adapter():
        assert_plain(model, steerings, requests, engine.run(steerings, requests))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3", "gpt2"])
def test_cuda_graphs_give_the_cpu_answers(architecture):
    model, random = tiny_model(architecture), Random(5)
    steerings = [vector_steering(1), vector_steering(2, seed=1).with_positions("generated"), None]
    requests = [request for _ in range(6) for request in random_requests(random)]
    requests += [Generation((n, 2, 3), Decoding(90, eos=(7, 8))) for n in range(30)]
    expected = Engine(model).run(steerings, requests)
    for found, row in zip(Engine(model.cuda()).run(steerings, requests), expected, strict=True):
        assert found == [pytest.approx(answer, abs=1e-3) for answer in row]
