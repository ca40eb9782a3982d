"""Runs against servers. With VLLM_COMMAND set, such as to "vllm serve --dtype float32", they are real ones.

That command gets a model, --port and further flags. It must serve on 127.0.0.1, with the dev routes,
processed log-probs and the loading of adapters.
"""

import socket
import threading
import time

import pytest
from omegaconf import OmegaConf
from torchtune_judges.recipes.online_dpo_distributed import Recipe

from tests.runs import ROOT, Run, read_jsonl
from tests.support.blocks import BY_COLUMN
from tests.support.evaluations import evaluated
from tests.support.learning import assert_learns_to_be_brief, learning_run
from tests.support.preview import preview
from tests.support.resuming import crashed_copy
from tests.support.servers import COMMAND, PATCHES, SHAPE, Served
from tests.tiers import slow_except
from tests.tiny import load_hf, write_model
from torchtune_judges import train
from torchtune_judges.config import Config, parse_config
from torchtune_judges.config.blocks import ServerConfig
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.sampling.vllm import weights as patches
from torchtune_judges.sampling.vllm.server import Server

# Over 200 tokens, of which the first block of the prefix cache is the same in all
ROWS = [{"prompt": f"{'All work and no play. ' * 10}{i}?"} for i in range(40)]
ROUNDING = {"fp32": 1e-4, "bf16": 0.06}
only_fake = pytest.mark.skipif(bool(COMMAND), reason="it changes the fake's insides")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With heads that vLLM's kernels take, and weights on the bf16 grid as a pretrained model's are."""
    folder = write_model(tmp_path_factory.mktemp("served"), "llama3", **SHAPE)
    plain = load_hf(folder)
    for parameter in plain.parameters():
        parameter.data = (parameter.data * (0.4 if parameter.ndim == 2 else 1)).bfloat16().float()
    plain.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def served(model):
    with Served(model, *PATCHES) as served:
        yield served


@pytest.fixture(scope="module")
def with_lora(model):
    with Served(model, *PATCHES, "--enable-lora") as served:
        yield served


@pytest.fixture
def server_run(tmp_path, model, request):
    def run(name="run", urls=None, rows=ROWS, **keys):
        urls = urls or request.getfixturevalue("with_lora" if "lora" in keys else "served").url
        keys = {"judge": BY_COLUMN, "max_steps": 4} | keys
        run = Run(tmp_path / name, model, rows, **keys)
        return run.set(f"sampling.server.urls=[{urls}]", "sampling.server.max_outage_seconds=30")

    return run


def assert_in_step(run):
    trained = [line for line in run.metrics if line["num_pairs"]]
    assert max(line["sampler_gap"] for line in trained) < ROUNDING[run.config.get("dtype", "fp32")]
    assert len(trained) > 3 and abs(trained[-1]["kl"]) > 0.01 and not list(run.output.glob("server/*"))


KINDS = {
    "whole": {"optimizer": {"_component_": "torch.optim.AdamW", "lr": 3e-3}},
    "changed": {"optimizer": {"_component_": "tests.fakes.ChangesFewWeights", "lr": 0.05}},
    "changed-bf16": {
        "optimizer": {"_component_": "tests.fakes.ChangesFewWeights", "lr": 0.05},
        "dtype": "bf16",
    },
    "adapters": {"optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-2}, "lora": {"rank": 8}},
}


def assert_sent_as(kind, run):
    first, *later = (line["sync_bytes"] for line in run.metrics)
    assert (first < 150_000) == (kind == "adapters")
    assert all(size < first / 4 if kind.startswith("changed") else size == first for size in later)


@pytest.mark.parametrize("kind", slow_except(KINDS, "changed"))
def test_the_server_stays_in_step_though_it_held_another_runs_weights(server_run, kind, monkeypatch):
    monkeypatch.setattr(patches, "FILE_BYTES", 5000)
    run = server_run(**KINDS[kind]).train()
    assert_in_step(run)
    assert_sent_as(kind, run)


@pytest.mark.slow
def test_it_stays_in_step_with_two_processes(server_run):
    runs = [server_run(kind, batch_size=2, **keys).warm(processes=2) for kind, keys in KINDS.items()]
    for kind, run in zip(KINDS, runs, strict=True):
        assert_in_step(run)
        assert_sent_as(kind, run)


@pytest.mark.slow
def test_a_server_that_refuses_patches_gets_whole_weights(server_run, with_lora):
    run = server_run(urls=with_lora.url, **KINDS["changed"]).train()
    assert_in_step(run)
    assert_sent_as("whole", run)


@pytest.mark.slow
def test_patches_give_way_to_whole_weights_and_old_files_are_removed(server_run):
    folders = []

    class Watching(Recipe):
        def train_step(self, step, batches):
            super().train_step(step, batches)
            folders.append(
                len([path for path in self.run.folder.path.glob("server/*/*") if "patches" not in path.name])
            )

    run = (
        server_run(max_steps=10, **KINDS["changed"])
        .set("optimizer.every=6", "optimizer.lr=0.005")
        .train(Watching)
    )
    assert_in_step(run)
    is_whole = [line["sync_bytes"] == run.metrics[0]["sync_bytes"] for line in run.metrics]
    assert 3 <= sum(is_whole) <= 5 and max(folders) == 2 and min(folders[4:]) == 1


@pytest.mark.slow
def test_a_stale_prefix_cache_would_show(server_run, monkeypatch):
    post = Server.post

    def forgetful(self, route, **body):
        if "reset_prefix_cache" in route and "stale" in vars(self):
            return {"success": True}
        vars(self).update({"stale": True} if "reset_prefix_cache" in route else {})
        return post(self, route + ("&clear_cache=false" if "pause" in route else ""), **body)

    monkeypatch.setattr(Server, "post", forgetful)
    run = server_run().set("optimizer.lr=0.03")
    with pytest.raises(RunError, match="so a server computes another model"):
        run.train()
    assert list(run.output.glob("checkpoints/step_*"))


@pytest.mark.slow
def test_it_learns_a_step_ahead(new_run, model, served):
    run = learning_run(new_run, model=model).set(
        f"sampling.server.urls=[{served.url}]", "sampling.steps_ahead=1"
    )
    assert_learns_to_be_brief(run.set("batch_size=8", "max_steps=16", "optimizer.lr=1e-3").train())
    assert [line["lag"] for line in run.metrics[:3]] == [0, 1, 1]


if COMMAND:  # it downloads the model, and takes minutes

    def test_smollm2_learns_to_be_brief(tmp_path):
        config = ROOT / "configs/smollm2_135m_length.yaml"
        keys = [f"output_dir={tmp_path}", "eval.num_prompts=16", "save_at_end=false"]
        keys += [
            f"dataset.system_prompt={'Be helpful and kind to all who ask. ' * 22}"
        ]  # over 200 tokens in all
        with Served(OmegaConf.load(config).pretrained, *PATCHES) as served:
            metrics = train(config, *keys, f"sampling.server.urls=[{served.url}]").metrics
        assert max(line.get("sampler_gap", 0) for line in metrics) < ROUNDING["fp32"]
        assert metrics[-1]["eval/completion_tokens"] < 0.8 * metrics[-1]["eval/start/completion_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"lora": {"rank": 8}}])
def test_evaluation_resuming_and_preview_work_through_it(server_run, capsys, keys):
    own = {"num_prompts": 4, "every_n_steps": 2, "sampling": {"temperature": 0}}
    keys = keys | {
        "eval": own,
        "save_every_n_steps": 1,
        "keep_last_n_checkpoints": None,
        "resume_from_checkpoint": True,
    }
    settings = ("optimizer.lr=3e-3", "sampling.stop_strings=[e,t]", "sampling.stop_tokens=[]")
    whole = server_run("whole", **keys).set(*settings).train()
    resumed = crashed_copy(whole, server_run("resumed", **keys).set(*settings), 2).train()
    assert [(one["chosen"], one["rejected"]) for one in resumed.pairs] == [
        (one["chosen"], one["rejected"]) for one in whole.pairs
    ]

    def texts(folder, step):
        return [line["text"] for line in read_jsonl(folder / f"eval/step_{step:06d}.jsonl")]

    for folder in (evaluated(whole)[1], evaluated(whole, "sampling.server=null")[1]):
        assert (texts(folder, 0), texts(folder, 1)) == (texts(whole.output, 0), texts(whole.output, 4))
    assert texts(whole.output, 0) != texts(whole.output, 4)

    fresh = server_run("fresh", **keys).set(*settings)
    shown = preview(fresh, capsys, "--json", "--prompts", "4")["examples"]
    assert {one["text"] for prompt in shown for one in prompt["samples"]} == {
        pair[side] for pair in whole.pairs[:4] for side in ("chosen", "rejected")
    }
    assert not fresh.output.exists()


@pytest.mark.slow
def test_one_of_two_servers_is_killed_within_a_step_and_comes_back(server_run, model, served, monkeypatch):
    answered, post = [], Server.post
    with Served(model, *PATCHES) as other:
        was_killed = threading.Event()

        def watched(self, route, **body):
            step = recipe.run.loader.position.step if recipe else 0
            if route == "/v1/completions" and self.url == other.url and step == 3 and not was_killed.is_set():
                was_killed.set()
                other.server.kill()
            answer = post(self, route, **body)
            answered.extend([(step, self.url)] * (route == "/v1/completions"))
            return answer

        class Restarting(Recipe):
            def train_step(self, step, batches):
                super().train_step(step, batches)
                if step == 4:
                    other.start()
                    assert other.wait() is not None
                    while other.client.weight_version().name != self.run.sampler.version.name:
                        time.sleep(0.1)

        recipe = None
        monkeypatch.setattr(Server, "post", watched)
        run = server_run(
            urls=f"{served.url},{other.url}", batch_size=8, epochs=9, max_steps=9, **KINDS["changed"]
        )
        recipe = run.set("judge._component_=tests.fakes.Slow").recipe(Restarting)
        recipe.train()
        recipe.run.finish()
    assert_in_step(run)
    steps = {step for step, url in answered if url == other.url}
    assert was_killed.is_set() and 4 not in steps and max(steps) > 4
    assert all(line["num_prompts"] == 8 for line in run.metrics)


@pytest.mark.slow
@only_fake
def test_a_server_that_syncs_a_little_later_still_gets_its_share(server_run, model, served):
    with Served(model, *PATCHES) as slower:
        engine, asked = slower.server.engine, []
        resume, complete = engine.resume, engine.v1_completions
        engine.resume = lambda: time.sleep(0.2) or resume()
        engine.v1_completions = lambda **request: asked.append(1) or complete(**request)
        server_run(urls=f"{served.url},{slower.url}").train()
    assert len(asked) >= 6  # of 16


@pytest.mark.slow
@only_fake
def test_an_answer_of_an_unknown_shape_to_a_sync_stops_the_run(server_run, model):
    with Served(model, *PATCHES) as odd:
        recipe = server_run(urls=odd.url).set("sampling.server.max_outage_seconds=1").recipe()
        odd.server.engine.reset_prefix_cache = lambda: None
        with pytest.raises(RunError, match="No server has had this run's weights"):
            recipe.train()


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["kill", "freeze", pytest.param("fail_updates", marks=only_fake)])
def test_with_no_server_left_the_run_saves_and_stops(server_run, model, fate):
    with Served(model) as only:

        class Losing(Recipe):
            def train_step(self, step, batches):
                super().train_step(step, batches)
                if step == 2:
                    getattr(only.server, fate)()
                    self.run.sampler.pool.cfg = ServerConfig(urls=[only.url], max_outage_seconds=2)

        run = server_run(urls=only.url)
        with pytest.raises(RunError, match=r"(?s)No server has had this run's weights.*saved as of step 2"):
            run.train(Losing)
    assert (run.output / "checkpoints/step_000002").exists()


@pytest.mark.slow
@only_fake
def test_a_server_that_hangs_within_a_request_is_left_for_another(server_run, model, served):
    with Served(model) as other:
        run = server_run(urls=f"{other.url},{served.url}", max_steps=2).set(
            "sampling.server.timeout_seconds=2"
        )
        recipe, hung = run.recipe(), []
        other.server.engine.v1_completions = lambda **_: (
            hung.append(other.server.freeze()) or other.server.thawed.wait()
        )
        recipe.train()
        recipe.run.finish()  # or it would go on loading its weights into the shared server
    assert hung and [line["num_prompts"] for line in run.metrics] == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "changes", "keys", "cause"),
    [
        (["--logprobs-mode", "raw_logprobs"], {}, {}, "it gives raw_logprobs"),
        (["--max-model-len", "99"], {}, {}, "it takes 99 tokens"),
        ([], {"num_hidden_layers": 3}, {}, "it computes another model|It must serve this model"),
        ([], {}, {"lora": {}}, "it cannot load an adapter of rank 16"),
        (["--enable-lora"], {}, {"lora": {}}, "so it computes another model"),
    ],
)
def test_a_wrong_set_up_is_refused_with_the_command_to_use(
    server_run, model, tmp_path, flags, changes, keys, cause
):
    folder = write_model(tmp_path / "other", "llama3", **SHAPE | changes)
    with Served(folder, *flags) as wrong, pytest.raises(InputError, match=cause) as refusal:
        server_run(urls=wrong.url, **keys).recipe()
    assert (
        f"VLLM_SERVER_DEV_MODE=1 {'VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 ' if keys else ''}vllm serve {model} "
        in str(refusal.value)
    )


@pytest.mark.slow
@only_fake
@pytest.mark.parametrize(
    ("route", "answer", "cause"),
    [
        ("weight_info", None, "it lacks vLLM's dev routes"),
        ("tokenize", lambda **_: {"tokens": [1]}, "it has another tokenizer"),
        ("collective_rpc", lambda **_: open("/no/such/folder"), "and see .* by that path"),  # noqa: SIM115
    ],
)
def test_a_server_that_cannot_serve_this_run_is_named(server_run, model, route, answer, cause):
    with Served(model) as wrong, pytest.raises(InputError, match=cause):
        setattr(wrong.server.engine, route, answer)
        server_run(urls=wrong.url).recipe()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.temperature=2.5", r"sampling\.temperature: a vLLM server takes 0\.01 to 2"),
        ("sampling.temperature=0.001", r"sampling\.temperature"),
        ("eval.sampling.temperature=3", r"eval\.sampling\.temperature"),
        (f"sampling.stop_tokens={list(range(3, 140))}", "stop_tokens: a vLLM server takes 128"),
    ],
    ids=range(4),
)
def test_a_setting_beyond_vllms_limits_is_refused_before_any_request(new_run, override, message):
    with pytest.raises(InputError, match=message):
        new_run().set("sampling.server.urls=[http://127.0.0.1:1]", override).recipe()


@pytest.mark.slow
def test_more_stop_strings_than_a_server_takes_all_stop(server_run):
    stops = list("abcdefghijkl")
    run = server_run(max_steps=1, sampling={"max_new_tokens": 40, "stop_strings": stops}).train()
    texts = [pair[side] for pair in run.pairs for side in ("chosen", "rejected")]
    assert not any(set(text[:-1]) & set(stops) for text in texts) and any(
        text[-1:] in stops[4:] for text in texts
    )


@only_fake
@pytest.mark.parametrize(
    "logprobs", [None, {"token_logprobs": [None]}, {"token_logprobs": [float("nan")]}, {"token_logprobs": []}]
)
def test_a_completion_without_its_log_probs_is_sampled_again(server_run, model, monkeypatch, logprobs):
    monkeypatch.setattr("torchtune_judges.sampling.vllm.pool.REST_SECONDS", 0.01)
    with Served(model) as flaky:
        engine = flaky.server.engine
        complete, faults = engine.complete, [{"token_ids": [40], "logprobs": logprobs}]
        engine.complete = lambda *args, **keys: (
            complete(*args, **keys) | (faults.pop() if faults and keys["max_tokens"] == 10 else {})
        )
        run = server_run(urls=flaky.url, max_steps=1).train()
    assert not faults and run.metrics[0]["sampler_gap"] < 1e-4


@pytest.mark.slow
def test_an_address_at_which_nothing_answers_is_refused(new_run):
    with socket.socket() as unused:  # bound by this test, and never listening
        unused.bind(("127.0.0.1", 0))
        server = {"urls": [f"http://127.0.0.1:{unused.getsockname()[1]}"], "max_outage_seconds": 0.1}
        run = new_run()
        run.config = OmegaConf.merge(run.config, {"sampling": {"server": server}})
        with pytest.raises(InputError, match=r"(?s)did not answer.*vllm serve"):
            run.recipe()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampling.server.urls=[node1:8000]"], "expected addresses such as"),
        (["sampling.server.urls=[http://a/v1,http://a]"], "named twice"),
        (["sampling.server.urls=[http://a]", "lora.quantize_base=true"], "cannot go with sampling.server"),
        (["sampling.steps_ahead=1", "sampling.min_pairs=2"], "cannot go with sampling.min_pairs"),
    ],
)
def test_keys_that_cannot_work_are_refused_as_the_config_is_read(new_run, overrides, message):
    with pytest.raises(InputError, match=message):
        parse_config(new_run().set(*overrides).config, Config)


@pytest.mark.slow
@only_fake
@pytest.mark.parametrize("key", ["top_p=0.9", "top_k=20", "min_p=0.01", "steps_ahead=1"])
def test_a_server_that_ignores_new_weights_is_noticed_under_any_setting(server_run, model, key):
    with Served(model) as deaf:
        deaf.server.engine.collective_rpc = lambda **_: None
        run = server_run(urls=deaf.url).set(f"sampling.{key}", "optimizer.lr=0.05")
        with pytest.raises(RunError, match=r"(?s)Step 2: .*computes another model.* --host 127\.0\.0\.1 "):
            run.train()


@pytest.mark.slow
def test_evaluate_and_preview_check_the_base_under_an_adapter(server_run, model, tmp_path, capsys):
    run = server_run(lora={"rank": 8}, max_steps=1, eval={"num_prompts": 1}).train()
    other = Run(tmp_path / "other", model).set("optimizer.lr=0.05").train().output / "final"
    with Served(other, "--enable-lora") as wrong:
        run.set(f"sampling.server.urls=[{wrong.url}]")
        with pytest.raises(InputError, match="computes another model"):
            evaluated(run)
        with pytest.raises(SystemExit, match="computes another model"):
            preview(run, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["preview", "evaluate"])
def test_another_command_leaves_a_live_runs_weights_alone(server_run, model, capsys, command):
    run = server_run(max_steps=1, eval={"num_prompts": 1}, resume_from_checkpoint=True).train()
    live = run.set("max_steps=2").recipe()
    before = sorted(run.output.glob("server/**/*"))
    with Served(model) as second:
        run.set(f"sampling.server.urls=[{second.url}]")
        preview(run, capsys) if command == "preview" else evaluated(run)
    assert before and sorted(run.output.glob("server/**/*")) == before
    live.train()
    live.run.finish()


@pytest.mark.slow
def test_no_patch_is_emptied_twice(server_run, model, monkeypatch):
    emptied, write_patches = [], patches.write_patches

    def noting(changes, folder, after):
        emptied.extend([after] * (changes == []))
        return write_patches(changes, folder, after)

    monkeypatch.setattr("torchtune_judges.sampling.vllm.weights.write_patches", noting)
    optimizer = KINDS["changed"]["optimizer"] | {"every": 5}
    run = server_run(optimizer=optimizer, max_steps=10, batch_size=1).set("optimizer.lr=0.01").train()
    assert_in_step(run)
    assert len(emptied) >= 4 and emptied == list(range(len(emptied)))
