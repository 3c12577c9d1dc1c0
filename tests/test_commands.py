"""The commands: their arguments, the files they write and the lines they print."""

import os
import pty
import re
import select
import subprocess
import termios
import time

import numpy as np
import pytest
from support.commands import BINARY, assert_mentions, call, spawn
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import inner_product, memory_data, squared_error
from support.probe import coarse

pytestmark = pytest.mark.usefixtures("classifier")

SCORES = r" loss = (\S+) \* 1  eval = (\S+)   "


def printed(pattern, text):
    """The numbers that the groups of `pattern` capture, a row per line that it matches whole."""
    return [[float(number) for number in match.groups()] for match in re.finditer(f"^{pattern}$", text, re.MULTILINE)]


def trained_bytes(marvin, *arguments):
    marvin.train(*arguments)
    return (marvin.folder / "out.marvin").read_bytes()


class TestUsage:
    def test_help_lists_the_commands(self):
        assert_mentions(call("--help").succeeded().out, "train", "test", "extract", "layers")

    @pytest.mark.parametrize(("command", "flag"), [("train", "--seed"), ("test", "--set"), ("extract", "--input")])
    def test_each_command_has_help(self, command, flag):
        assert_mentions(call(command, "--help").succeeded().out, f"marvin {command}", "--device", "--no-fuse", flag)

    @in_precisions("half", "double")
    def test_version_names_the_precision(self, precision):
        text = call("--version", precision=precision).succeeded().out
        assert re.search(r"\d+\.\d+", text)
        assert_mentions(text, "marvin", precision)

    @pytest.mark.parametrize(
        ("line", "cause"),
        [
            ("", "train"),
            ("trian net.json", "trian"),
            ("train", "train"),
            ("train net.json --fast", "--fast"),
            ("train net.json --seed", "--seed"),
            ("train net.json --seed soon", "soon"),
            ("train net.json --device fastest", "--device"),
            ("train net.json --set max_iter", "--set"),
            ("train net.json init.marvin soon", "soon"),
            ("train net.json init.marvin 1 2", "train"),
            ("test net.json init.marvin prob", "test"),
            ("extract net.json init.marvin", "extract"),
            ("extract net.json init.marvin fc,prob one.tensor", "file"),
        ],
    )
    def test_bad_usage_gives_status_2(self, marvin, line, cause):
        result = call(*line.split(), folder=marvin.folder)
        assert result.status == 2, result
        assert_mentions(result.err, cause)

    @on_each_device
    def test_a_gpu_that_does_not_exist_is_an_error(self, marvin):
        marvin.refuses("train", "net.json", "--device", 99, naming=["--device"])
        assert marvin.train(), "the error must leave the process usable"


class TestTrain:
    @on_each_device
    def test_snapshot_i_holds_i_updates(self, marvin):
        before = marvin.listing()
        marvin.train("init.marvin", "--set", "train.snapshot_iter=2")
        written = {name for name in marvin.listing() - before if name.endswith(".marvin")}
        assert written == {"out.marvin", "out_snapshot_2.marvin", "out_snapshot_4.marvin"}
        snapshot = marvin.read_weights("out_snapshot_4.marvin")["fc.weight"]
        assert_close(snapshot, marvin.train("init.marvin", "--set", "train.max_iter=4")["fc.weight"], 1e-6)

    def test_a_starting_iteration_is_not_snapshotted(self, marvin):
        marvin.train("init.marvin", 2, "--set", "train.snapshot_iter=2")
        assert [path.name for path in marvin.folder.glob("*snapshot*.marvin")] == ["out_snapshot_4.marvin"]
        assert marvin.log("train")[0]["iteration"] == "2"

    def test_zero_means_never(self, marvin):
        flags = [
            word for key in ("snapshot_iter", "display_iter", "test_interval") for word in ("--set", f"train.{key}=0")
        ]
        assert "Iteration" not in marvin.run("train", "net.json", *flags).out
        assert [path.name for path in marvin.folder.glob("out*.marvin")] == ["out.marvin"]

    def test_folders_are_created(self, marvin):
        marvin.run("train", "net.json", "--set", "train.path=runs/first try/net")
        assert {"runs/first try/net.marvin", "runs/first try/net_log.csv"} <= marvin.listing()

    def test_it_may_replace_the_weights_it_started_from(self, marvin):
        assert trained_bytes(marvin) != trained_bytes(marvin, "out.marvin")

    @on_each_device
    def test_lines_and_log_report_the_weights_of_their_iteration(self, marvin, classifier):
        out = marvin.run("train", "net.json", "init.marvin", "--set", "train.snapshot_iter=2").out
        weights = {0: classifier.weights} | {i: marvin.read_weights(f"out_snapshot_{i}.marvin") for i in (2, 4)}
        # An epoch is two batches, so even iterations see the first four items.
        training = [
            [i, 0.05 * (1 + 1e-4 * i) ** -0.75, *classifier.scores("train", w, slice(4))] for i, w in weights.items()
        ]
        testing = [[i, *classifier.scores("test", w)] for i, w in weights.items()]

        def logged(phase, *columns):
            return [[float(row[column]) for column in columns] for row in marvin.log(phase)]

        assert_close(printed(rf"Iteration (\d+)  learning_rate = (\S+){SCORES}", out), training, 1e-4)
        assert_close(printed(rf" {{81}}Iteration (\d+){SCORES}", out), testing, 1e-4)
        assert_close(logged("train", "iteration", "learning_rate", "loss", "accuracy"), training, 1e-4)
        assert_close(logged("test", "iteration", "loss", "accuracy"), testing, 1e-4)

    def test_the_log_has_a_row_for_each_loss_that_ran(self, marvin, classifier):
        extra = squared_error("fc prob", phase="Testing") | {"name": 'odd, "name"'}
        marvin.write_net([*classifier.layers, extra], max_iter=1, test_iter=1)
        marvin.train()
        header = (marvin.folder / "out_log.csv").read_text().splitlines()[0]
        assert header == "iteration,phase,layer,loss,accuracy,learning_rate"
        assert [row["layer"] for row in marvin.log("train")] == ["prob_loss"]
        rows = [(row["layer"], bool(row["accuracy"])) for row in marvin.log("test")]
        assert rows == [("prob_loss", True), (extra["name"], False)]

    def test_a_frozen_layer_is_neither_updated_nor_decayed(self, marvin, classifier):
        data, frozen = classifier.layers[:2], inner_product("data", "fc", 3, train_me=False)
        marvin.write_net([*data, frozen, inner_product("fc", "y", 1), squared_error("y label")], max_iter=3)
        assert np.array_equal(marvin.train("init.marvin")["fc.weight"], classifier.weights["fc.weight"])


class TestSeed:
    def test_it_fixes_the_run(self, marvin):
        first = trained_bytes(marvin, "--seed", 1)
        assert first == trained_bytes(marvin, "--seed", 1)
        assert first == trained_bytes(marvin, "--set", "train.seed=1")
        assert first != trained_bytes(marvin, "--seed", 2)

    def test_a_drawn_seed_is_printed(self, marvin):
        result = marvin.run("train", "net.json")
        first = (marvin.folder / "out.marvin").read_bytes()
        seed = re.search(r"seed\D{1,4}(\d+)", result.err + result.out, re.IGNORECASE)
        assert seed, result
        assert first == trained_bytes(marvin, "--seed", seed[1])
        assert first != trained_bytes(marvin)


class TestSet:
    def test_it_takes_json_or_bare_text(self, marvin):
        settings = ["fc.num_output=5", "fc.weight_filler=Constant", "fc.weight_filler_param=0.5", "fc.bias_term=false"]
        weights = marvin.train(*(word for each in [*settings, "train.max_iter=0"] for word in ("--set", each)))
        assert list(weights) == ["fc.weight"]
        assert np.array_equal(weights["fc.weight"], np.full((5, 32), 0.5))

    def test_it_takes_lists(self, marvin, classifier):
        found = marvin.extract(["data"], "--set", 'testSet.file_data=["train.tensor", "train_y.tensor"]')
        assert np.array_equal(found["data"], classifier.data["train"])

    @pytest.mark.parametrize(("setting", "cause"), [("ghost.group=2", "ghost"), ("fc.num_output=many", "num_output")])
    def test_mistakes_are_refused(self, marvin, setting, cause):
        marvin.refuses("train", "net.json", "--set", setting, naming=[cause])


class TestTest:
    @on_each_device
    @in_precisions("half", "float")
    def test_padding_is_never_scored(self, marvin, classifier):
        result = marvin.run("test", "net.json", "init.marvin")
        tolerance = TOLERANCE[marvin.precision]
        batches = [[i, *classifier.scores("test", items=slice(4 * i, 4 * i + 4))] for i in range(2)]
        assert_close(printed(rf"Iteration (\d+)  {SCORES}", result.out), batches, tolerance)
        assert result.mean_scores() == pytest.approx((7, *classifier.scores("test")), rel=tolerance)

    def test_the_closing_line_is_the_originals(self, marvin, classifier):
        out = marvin.run(
            "test", "net.json", "init.marvin", "--set", "testSet.batch_size=1", "--set", "test.display_iter=0"
        ).out
        assert_close(
            printed(r"Average over (7) iterations   eval = (\S+)  ", out), [[7, classifier.scores("test")[1]]], 1e-6
        )
        assert "Iteration" not in out

    def test_weights_default_to_those_that_train_wrote(self, marvin, classifier):
        marvin.refuses("test", "net.json", naming=["out.marvin"])
        expected = classifier.scores("test", marvin.train())
        assert marvin.run("test", "net.json").mean_scores() == pytest.approx((7, *expected), rel=1e-4)

    def test_training_files_are_not_opened(self, marvin):
        for name in ("train.tensor", "train_y.tensor"):
            (marvin.folder / name).unlink()
        assert marvin.run("test", "net.json", "init.marvin").mean_scores()[0] == 7

    @on_each_device
    def test_features_can_be_split_over_files(self, marvin, classifier):
        before = marvin.listing()
        marvin.run("test", "net.json", "init.marvin", "prob", "p.tensor", 1)
        assert marvin.listing() - before == {"p.tensor_0.tensor", "p.tensor_1.tensor"}
        for index, items in enumerate(np.split(classifier.data["test"], [4])):
            assert_close(marvin.read(f"p.tensor_{index}.tensor"), classifier.probabilities(items), 1e-4)


class TestExtract:
    def test_it_writes_what_test_writes(self, marvin):
        for command in ("test", "extract"):
            marvin.run(command, "net.json", "init.marvin", "fc", f"{command}_fc.tensor")
        assert_close(marvin.read("extract_fc.tensor"), marvin.read("test_fc.tensor"), 1e-6)

    @on_each_device
    @in_precisions("half", "float")
    @pytest.mark.parametrize("count", [1, 8, 13])
    def test_input_feeds_any_number_of_items_and_needs_no_other_file(self, marvin, classifier, count):
        for path in marvin.folder.glob("*.tensor"):
            path.unlink()
        photos = coarse(count, 2, 4, 4)
        marvin.write("photos.npy", photos)
        found = marvin.extract(["prob"], "--input", "data=photos.npy")["prob"]
        assert_close(found, classifier.probabilities(photos), TOLERANCE[marvin.precision])

    def test_labels_are_not_opened_unless_needed(self, marvin, classifier):
        (marvin.folder / "test_y.tensor").unlink()
        assert_close(marvin.extract(["prob"])["prob"], classifier.probabilities(classifier.data["test"]), 1e-4)
        marvin.refuses("extract", "net.json", "init.marvin", "label", "y.tensor", naming=["test_y.tensor"])

    def test_layers_that_are_not_needed_need_no_weights(self, marvin, classifier):
        marvin.write("data.tensor", classifier.data["test"])
        marvin.write_net([memory_data("data", 4), inner_product("data", "fc", 3), inner_product("fc", "head", 2)])
        assert marvin.extract(["fc"])["fc"].shape == (7, 3, 1, 1)

    def test_an_existing_output_is_replaced(self, marvin):
        (marvin.folder / "fc.tensor").write_bytes(b"stale" * 1000)
        before = marvin.listing()
        marvin.run("extract", "net.json", "init.marvin", "fc", "fc.tensor")
        assert marvin.read("fc.tensor").shape == (7, 3, 1, 1)
        assert marvin.listing() == before

    @pytest.mark.parametrize("name", ["net.json", "init.marvin", "test.tensor", "./test.tensor"])
    def test_an_output_that_is_also_an_input_is_refused(self, marvin, name):
        content = (marvin.folder / name).read_bytes()
        marvin.refuses("extract", "net.json", "init.marvin", "fc", name, naming=[name.removeprefix("./")])
        assert (marvin.folder / name).read_bytes() == content

    def test_an_unknown_response_is_refused(self, marvin):
        marvin.refuses("extract", "net.json", "init.marvin", "fc,porb", "a.tensor,b.tensor", naming=["porb", "prob"])

    @pytest.mark.parametrize("response", ["ghost", "fc"])
    def test_input_must_name_a_data_response(self, marvin, response):
        line = ["extract", "net.json", "init.marvin", "prob", "p.tensor", "--input", f"{response}=train.tensor"]
        marvin.refuses(*line, naming=[response])


class TestProcess:
    @pytest.mark.parametrize(("line", "status"), [("--version", 0), ("train absent.json", 1), ("trian", 2)])
    def test_exit_status(self, marvin, line, status):
        assert spawn(*line.split(), folder=marvin.folder).status == status

    @on_each_device
    def test_pipes_get_plain_lines(self, marvin):
        result = spawn("train", "net.json", "--device", marvin.device, folder=marvin.folder).succeeded()
        assert "Iteration 4  learning_rate" in result.out
        assert not {"\r", "\x1b"} & set(result.out + result.err)

    def test_without_a_gpu_it_runs_on_the_cpu_and_says_so(self, marvin):
        result = spawn("test", "net.json", "init.marvin", folder=marvin.folder, CUDA_VISIBLE_DEVICES="").succeeded()
        assert result.mean_scores()[0] == 7
        assert_mentions(result.err, "CPU")

    def test_a_terminal_gets_a_progress_bar(self, marvin, classifier):
        marvin.write_net(classifier.layers, max_iter=10**9, display_iter=1000, test_iter=0, snapshot_iter=0)
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 120))
        command = [BINARY, "train", "net.json", "--device", "cpu"]
        environment = os.environ | {"TERM": "xterm"}
        bar = re.compile(rb"\r(?=[^\r\n]*items/s)(?=[^\r\n]*loss)(?=[^\r\n]*(left|ETA))")
        shown, deadline = b"", time.monotonic() + 30
        with subprocess.Popen(command, cwd=marvin.folder, env=environment, stdout=terminal, stderr=terminal) as process:
            try:
                while not bar.search(shown) and process.poll() is None and time.monotonic() < deadline:
                    if select.select([screen], [], [], 0.1)[0]:
                        shown += os.read(screen, 65536)
            finally:
                process.kill()
                os.close(screen)
                os.close(terminal)
        assert bar.search(shown), shown[-1000:]
