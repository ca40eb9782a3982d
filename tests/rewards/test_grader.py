import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import psutil
import pytest

from torchtune_judges.rewards import accuracy_reward, get_cosine_scaled_reward
from torchtune_judges.rewards.grading import answers, pool
from torchtune_judges.rewards.grading.answers import surely_differ
from torchtune_judges.rewards.grading.grader import grade

TOWER = r"\boxed{9^{9^{9^9}}}"

# A gold, answers that equal it, and answers that do not.
CASES = [
    (r"2\sqrt{3}", [r"\sqrt{12}", r"2\sqrt3", "2√3", "2*sqrt(3)"], ["2", "3", "3.46"]),
    (r"\frac43", [r"\dfrac{4}{3}", "4/3", r"1\frac13", "1 1/3", "1.333333"], ["4", "43", "1.33"]),
    (
        r"\frac{3}{2}-\frac{1}{2}i",
        ["1.5-0.5i", r"\frac{3-i}{2}", "-0.5i + 1.5"],
        ["1.5+0.5i", "1.5-0.5", "1.5-0.4i"],
    ),
    ("6 - i", ["6.0 + -1.0i", "6-1i"], ["6.0 + 1.0i"]),
    ("0.25i", [r"\frac{i}{4}", r"\frac14 i"], ["0.25"]),
    (r"1.5\pm0.5i", [r"\frac{3+i}{2}, \frac{3-i}{2}"], [r"\frac{3+i}{2}"]),
    (
        r"\frac{1 \pm \sqrt{7}}{2}",
        [r"\frac{1+\sqrt{7}}{2}, \frac{1-\sqrt{7}}{2}", r"\frac12\pm\frac{\sqrt7}{2}"],
        [r"\frac{1+\sqrt{7}}{2}", r"\frac{1\pm\sqrt{5}}{2}"],
    ),
    (
        r"x=\frac{-3 \pm \sqrt{5}}{2}",
        [r"\frac{-3+\sqrt{5}}{2}, \frac{-3-\sqrt{5}}{2}"],
        [r"\frac{3 \pm \sqrt{5}}{2}"],
    ),
    (r"2(1\pm\sqrt3)", [r"2+2\sqrt3, 2-2\sqrt3", r"2\mp2\sqrt3"], [r"2\pm\sqrt3"]),
    (r"(\pm 3, 0)", ["(3, 0), (-3, 0)"], ["(3, 0)", "(-3, 3, 0)"]),
    (r"\frac 59", [r"\frac{10}{18}"], ["5", "59"]),
    (r"\frac9{19}", ["9/19"], ["9"]),
    (r"\frac{270}7\text{ degrees}", [r"\frac{270}{7}^\circ", "270/7"], ["270"]),
    (r"11\sqrt2", [r"\sqrt{242}"], ["11"]),
    (r"$\frac{\pi}{2}$.", [r"\frac\pi2", "pi/2"], [r"\pi"]),
    (r"So $x = 3$, and the area is $\boxed{\frac{9}{2}}$ after 2 steps.", ["4.5"], ["3", "2"]),
    (r"The roots are $\boxed{1}$ and $\boxed{-2}$.", ["-2, 1"], ["-2", "1"]),
    (
        "He earns 3 * 400 = <<3*400=1200>>1200\n#### 1,200",
        ["1200", "1,200", r"\$1{,}200.00"],
        ["1", "200", "3"],
    ),
    ("It falls.\n#### -3", ["-3", "\N{MINUS SIGN}3"], ["3"]),
    (
        42,
        ["42", "42.0", "x = 42", "40 + 2 = 42", r"\text{42}", "042", r"42 \text{ apples}", "42 apples"],
        ["-42", "42x"],
    ),
    (
        42,
        [],
        [
            "41, 42",
            r"42 \text{ or } 43",
            r"42 \text{ or more}",
            r"\text{not } 42",
            "4 2",
            r"42 \text{ million}",
        ],
    ),
    (18.0, ["18"], ["180"]),
    (np.int64(7), ["7"], ["8"]),
    (Fraction(1, 3), [r"\frac13"], ["1"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    (1e-7, ["10^{-7}", "1e-7", r"1 \times 10^{-7}"], ["0", "2e-7", "0.0000002"]),
    (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{98}}", "0"]),
    (10**20, ["10^{20}"], [str(10**20 + 1)]),
    (["$5$"], ["5"], ["6"]),
    (r"11,\! 111,\! 100", ["11111100"], ["11"]),
    (r"\$18.90", ["18.9", "18.90 dollars"], ["18"]),
    (".35625", ["0.35625", r"\frac{57}{160}"], ["35625"]),
    ("2.5 million", ["2500000"], ["2.5"]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"(3,\pi/2)"], [r"(\pi/2, 3)", "3"]),
    ("(1,200)", ["(1, 200)"], ["1200"]),
    ("-2,1", ["1, -2", r"\{1,-2\}", r"1 \text{ and } -2", "x = 1, x = -2"], ["(-2,1)", "1", "1, -2, 3"]),
    ("(3,4]", [r"\left(3, 4\right]", r"3 < x \le 4"], ["[3,4]", "(3,4)"]),
    (r"x \in [-2,7]", ["[-2, 7]"], ["[-2, 8]"]),
    (r"(-\infty, 2) \cup (3, \infty)", [r"(3,\infty)\cup(-\infty,2)"], [r"(-\infty, 2)"]),
    (r"1 \pm \sqrt{19}", [r"1+\sqrt{19}, 1-\sqrt{19}"], [r"1+\sqrt{19}"]),
    ("y = 2x + 3", ["y = 3 + 2x", "2x - y + 3 = 0"], ["y = 2x", "3"]),
    ("5x - 7y + 11z + 4 = 0", ["5x-7y+11z=-4"], ["0"]),
    ("x=5", ["5"], ["y=6"]),
    ("2t", [r"t \cdot 2"], ["2"]),
    ("2 ab", ["2ba"], ["2"]),
    ("p - q", ["-q+p"], ["q - p"]),
    ("3xyz", ["3zyx"], ["3"]),
    ("7(x-3)(x+3)", ["7x^2-63"], ["7"]),
    ("6+9i", ["9i+6"], ["6"]),
    (r"\cot x", [r"\frac{\cos x}{\sin x}"], [r"\tan x"]),
    (r"\log_2 3", [r"\log_{2}(3)"], ["3"]),
    (
        r"\begin{pmatrix} -1/3 \\ 2/3 \end{pmatrix}",
        [r"\begin{bmatrix}-\frac13\\\frac23\end{bmatrix}"],
        ["2/3"],
    ),
    (r"25\%", ["25", "25%", "0.25", r"25 \text{ percent}"], [r"0.25\%", "2.5"]),
    (r"145^\circ", ["145", "145°", "145 degrees", r"145^{\circ}"], ["14"]),
    (r"30^\circ, 150^\circ", ["150, 30"], ["30"]),
    (r"864 \mbox{ inches}^2", ["864", r"864\text{ in}^2", "864 square inches"], ["864^2"]),
    ("5 cm", ["5", r"5\,\mathrm{cm}", "5cm", "5 centimeters"], [r"5 \text{ km}"]),
    (r"12^{\mathrm{th}}\ \text{grade}", ["12"], ["1"]),
    (r"\frac{R}{r}", ["R/r"], ["1", "r/R"]),
    (0, ["x = 0", "f(2) = 0", "m + n = 0"], ["x^2 - 3x + 2 = 0"]),
    (r"2\mathbf{i}+3\mathbf{j}", [r"3\mathbf{j}+2\mathbf{i}"], [r"2\mathbf{i}+3\mathbf{k}"]),
    ("2:3:4", ["2:3:4"], ["2:4:3"]),
    (r"\frac{5}{16}", ["5:16"], ["5:17"]),
    ("x=1, y=2", ["(1,2)", "y=2, x=1"], ["(2,1)"]),
    ("(1,2)", ["P(1,2)", r"\langle 1, 2 \rangle"], ["P(2,1)"]),
    (r"5\text{ m/s}", ["5", "5 m/s"], [r"5\text{ km/h}"]),
    (r"5\text{ cm}^2", [r"5\text{ cm}^{2}"], [r"5\text{ cm}^3"]),
    (r"5\text{ km north}", ["5"], [r"5\text{ km south}", r"5\text{ tenths}"]),
    (r"(-\infty,-1)\cup(3,\infty)", [r"x<-1 \text{ or } x>3"], [r"x<-1 \text{ and } x>3"]),
    (r"\{x \mid x>1\}", ["x > 1", r"(1, \infty)"], ["x < 1"]),
    (70000, ["x=70,000", "70000 eggs", r"\text{Total} = 70000", r"\color{red}{70000}", "B) 70000"], ["x=70"]),
    (r"0.1\overline{6}", [r"\frac16"], ["0.16"]),
    ("52_8", ["52_{8}"], ["52_9", "52"]),
    (r"4:30 \text{ p.m.}", ["4:30 PM", "4:30"], ["2:15", "4:30 am"]),
    (r"\text{Paris}", ["Paris", r"\textbf{paris}"], ["Pairs", r"\text{Pairs}", "Paris or Rome"]),
    ("Paris", [r"\text{Paris}"], ["Pairs"]),
    (r"\text{east}", ["East"], ["seat"]),
    ("No", [r"\text{no}"], ["on"]),
    (r"\text{no solution}", ["No solution"], ["solution"]),
    (r"\text{(C)}", ["C", "(C)", r"\textbf{(C)}\ 12"], ["B", "B, C"]),
    (r"\textbf{(B)}\ 12", ["12", "B"], ["(A) 12", "13"]),
    ("9 (plums)", ["9", "9 plums", "9 (plums)"], ["8", "9 (or more)", "9 (ab)", "9 (theta)", "9 (sinx)"]),
    *[(f"5 ({unit})", ["5"], ["6"]) for unit in ("DVDs", "cm2", "°C", "$", "T-shirts", "boy")],
    ("2.5 (m)", ["2.5", r"2.5 \text{ m}"], [r"2.5 \text{ km}"]),
    ("$12 (square feet)", ["12"], ["144"]),
    (
        r"5, \frac{1 \pm \sqrt{7}}{2}",
        [r"\frac{1-\sqrt7}{2}, 5, \frac{1+\sqrt7}{2}"],
        [r"5, \frac{1+\sqrt7}{2}"],
    ),
    (r"\{\pm 1, \pm 2i\}", ["1, -1, 2i, -2i"], ["1, 2i"]),
    (r"\{x \mid x \neq 4\}", [r"\{x | x \ne 4\}", "x ≠ 4"], [r"\{x \mid x \neq 5\}", "4", "x = 4"]),
    (r"\{x \in \mathbb{R} : x \geq 2\}", [r"[2, \infty)"], [r"(2, \infty)"]),
    (
        r"\{x \mid x = 2k\pi, k \in \mathbb{Z}\}",
        [r"\left\{ x : x=2k\pi,\ k\in\mathbb{Z} \right\}"],
        [r"\{x \mid x = k\pi, k \in \mathbb{Z}\}"],
    ),
    (r"\{x \mid x < 3, x \in \mathbb{Z}\}", [r"\{x|x<3,x\in\mathbb{Z}\}"], ["x < 3"]),
    (
        "3 ft \N{MULTIPLICATION SIGN} 7 ft",
        [r"3 \text{ ft} \times 7 \text{ ft}", "3 feet by 7 feet"],
        ["3 ft by 8 ft", "21"],
    ),
    ("2 hours 30 minutes", [r"2\text{ h } 30\text{ min}"], ["2 hours", "30", "2 hours 20 minutes"]),
    ("-2./7", [r"-\frac{2}{7}"], [r"\frac27"]),
    (r"m_{\max}=\hbar k", [r"k \hbar", r"m_{\max} = k\hbar"], [r"m_{\max}=2\hbar k", "h k"]),
    (
        r"\text{Area} = 6 \text{ cm}^2, \text{Perimeter} = 10 \text{ cm}",
        ["perimeter = 10, area = 6"],
        ["area = 10, perimeter = 6", "6", "10"],
    ),
    (r"v_{\min}=2; v_{\max}=5", [r"v_{\max}=5, v_{\min}=2"], [r"v_{\max}=2, v_{\min}=5"]),
]


@pytest.mark.parametrize(("gold", "equal", "unequal"), CASES, ids=[repr(case[0])[:30] for case in CASES])
def test_a_gold_is_read_whole(gold, equal, unequal):
    texts = equal + unequal
    rewards = accuracy_reward([rf"So it is $\boxed{{{answer}}}$." for answer in texts], [gold] * len(texts))
    assert dict(zip(texts, rewards, strict=True)) == dict.fromkeys(equal, 1.0) | dict.fromkeys(unequal, 0.0)


@pytest.mark.parametrize(
    "gold",
    [
        *[None, "", " ", float("nan"), [1, 2], {"a": 2}, "proof", "forty two", "See the 2 figures above."],
        *[
            "She has 2 cats and 3 dogs",
            r"2 \text{ if } x > 0",
            r"\frac{2}{",
            "2 +",
            "2)",
            "2 is the only one",
        ],
        r"Part one gives $\boxed{1}$. Using that in part two, we get $\boxed{2}$.",
    ],
)
def test_a_gold_that_cannot_be_read_whole_gives_none(gold):
    assert accuracy_reward([r"\boxed{2}"], [gold]) == [None]


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        (r"\boxed{7}. Again: \boxed{7}", 1),
        (r"\boxed{7} or \boxed{\frac{14}{2}}", 1),
        (r"I get \boxed{5}. Wait, I dropped a term, so it is \boxed{7}.", 1),
        (r"I get \boxed{7}. Wait, I dropped a term, so it is \boxed{5}.", 0),
        (r"\boxed{7}, in \boxed{} as asked.", 1),
        (r"$\boxed 7$", 1),
        (r"\fbox{7}", 1),
        ("The final answer is $7$. I hope it is correct.", 1),
        ("**Answer:** 7", 1),
        ("3 + 4\n#### 7", 1),
        ("<answer>7</answer>", 1),
        ("7", 1),
        ("Final Answer: The final answer is $7$. I hope it is correct.", 1),
        ("The answer is 7, since 3 + 4 = 7.", 1),
        ("The answer is:\n$$\n7\n$$", 1),
        ("**Final Answer**\n7", 1),
        (r"\boxed{7}. Let me check that the answer is right.", 1),
        (r"\boxed{5}. Wait, I could have made an error. It is \boxed{7}", 1),
        (r"\boxed{7}. Wait, that is wrong. The answer is 5.", 0),
        (r"First guess: \boxed{5}. Second guess: \boxed{7}", 0),
        (r"\boxed{5} \boxed{6} \boxed{7}", 0),
        ("\\boxed{7}\n\n\\boxed{6}\n\n\\boxed{7}", 0),
        (r"It is $\boxed{6}$, or maybe it could be $\boxed{7}$.", 0),
        ("The answer is 6 or 7.", 0),
        ("The answer is 6. The answer is 7.", 0),
        ("I have 7 ideas", 0),
        (r"\boxed{7", 0),
        (r"\boxed{7} Wait, that is wrong. It is \boxed{1", 0),
        (r"\boxed{7} Wait, that is wrong. It is \boxed{", 0),
        (r"\boxed{7} On second thought, \boxed{\frac{1}{", 0),
        (r"\boxed{7}. I use \boxed{} here. Wait, wrong. \boxed{5", 0),
        (r"\boxed{7}, and not in <answer> tags", 1),
        ("<answer>7</answer> No: <answer>5", 0),
        (r"\boxed{7}. So the result is \boxed{7", 1),
        ("", 0),
    ],
)
def test_the_final_answer_counts_and_guesses_do_not(completion, reward):
    assert accuracy_reward([completion], [7]) == [reward]


def test_what_was_extracted_is_logged():
    logged = {}
    accuracy_reward([r"\boxed{\dfrac12}", "I do not know."], ["x\n#### 3"] * 2, logged.__setitem__)
    assert logged == {
        "solution": ["x\n#### 3"] * 2,
        "gold_parsed": ["3", "3"],
        "answer_parsed": [r"\frac{1}{2}", None],
        "grader_gave_up": [False, False],
    }


@pytest.mark.slow
def test_a_power_tower_scores_0_with_a_counted_warning_and_grading_goes_on(monkeypatch, caplog):
    accuracy_reward([r"\boxed{\sqrt4}"], [2])
    monkeypatch.setattr(pool, "TIMEOUT_SECONDS", 2.0)
    logged = {}
    assert accuracy_reward([TOWER, r"\boxed{2}"], [2, 2], logged.__setitem__) == [0.0, 1.0]
    assert logged["grader_gave_up"] == [True, False] and "so far" in caplog.text


def test_each_gold_is_parsed_once_and_each_completion_graded_once(monkeypatch):
    calls, call = [], pool._Worker._call
    monkeypatch.setattr(pool._Worker, "_call", lambda self, *args: calls.append(args[0]) or call(self, *args))
    completions, golds = [r"\boxed{9001}", r"\boxed{9002}"], [9001, 9001]
    accuracy_reward(completions, golds)
    get_cosine_scaled_reward(10)(completions, golds, [[1], [1]])
    assert calls == ["show_gold", "grade", "grade"]


def test_grading_works_from_threads_that_end():
    for start in (0, 8):
        with ThreadPoolExecutor(8) as threads:
            results = threads.map(
                lambda n: accuracy_reward([rf"\boxed{{{n}}}"] * 2, [n, n + 1]), range(start, start + 8)
            )
        assert list(results) == [[1.0, 0.0]] * 8


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy worker ends at its time-out")
def test_an_unguarded_script_grades_without_torch_and_no_worker_outlives_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys\n"
        "from torchtune_judges.rewards import accuracy_reward\n"
        "from torchtune_judges.rewards.grading import pool\n"
        "pool.TIMEOUT_SECONDS = 600\n"
        "print(accuracy_reward(['2'], [2]), 'torch' in sys.modules, flush=True)\n"
        f"accuracy_reward([{TOWER!r}], [2])\n"
    )
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=os.environ
    ) as script:
        assert script.stdout.readline() == b"[1.0] False\n"
        [worker] = psutil.Process(script.pid).children()
        assert worker.rlimit(psutil.RLIMIT_AS)[0] == 2 * 2**30
        time.sleep(1)
        script.kill()
    deadline = time.monotonic() + 10
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gold", "other"),
    [
        (r"y=C_1e^{2x}\cos(3x)+C_2e^{2x}\sin(3x)+\frac{x^2}{13}", r"C_1e^{-2x}\cos(3x)+C_2e^{2x}\sin(2x)"),
        (r"\sum_{n=1}^{\infty}\frac{\cos(nx)}{n^2}", r"\sum_{n=1}^{\infty}\frac{(-1)^n\sin(nx)}{n}"),
        (r"\sum_{n=1}^{\infty}\frac{3^n(x-2)^n}{n^2+1}", r"\sum_{n=1}^{\infty}\frac{2^n(x-2)^n}{n^2+1}"),
        (r"\sum_{n=0}^{\infty}\frac{x^n}{n!}", r"e^{2x}"),
        (r"x^2y^3+e^{xy}+\sin(x+y)=C", r"x^3y^2+e^{xy}-\cos(x+y)=C"),
        (r"x=c e^t\cos 2t, y=c e^t\sin 2t", r"x=c e^t\cos 3t, y=c e^t\sin 3t"),
    ],
)
def test_long_expressions_are_told_apart_without_simplifying(gold, other, monkeypatch):
    monkeypatch.setattr(answers, "verify", None)
    assert grade(gold, rf"\boxed{{{other}}}") == (False, answers.read_answer(other, True).text)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (r"\sum_{n=0}^{\infty}\frac{x^n}{n!}", "e^x"),
        (r"\sum_{n=1}^{\infty}\frac{1}{n^2}", r"\frac{\pi^2}{6}"),
        (r"\sum_{n=0}^{\infty}(3x)^n", r"\sum_{k=1}^{\infty}(3x)^{k-1}"),
        (r"(x+10^{9})^2-10^{18}", r"x^2+2 \cdot 10^{9}x"),
        ("x^2+y^2=25", "2y^2=50-2x^2"),
        (r"y=\frac{1}{C-x}", "y(C-x)=1"),
    ],
)
def test_values_never_tell_equal_expressions_apart(first, second):
    assert not surely_differ(*(answers.read_answer(text, True).value for text in (first, second)))
