"""No wrong answer passes, and the usual spellings of a right one do."""

import pytest

from vidllm.scoring.answer_kinds import is_correct

CHOICES = "Which?\nA. a cat\nB. a dog\n(C) a bird\nD) 3 fish\nAnswer with the letter."
ORDER = "Put them in order: (A) sit (B) stand (C) walk"
REFERENCES = ["B", "(B)", "B.", "B. a dog", "(B) a dog", "a dog", "<think>It barks.</think><answer>B</answer>"]
RIGHT = [
    *('The answer is "B".', "It doesn't show a cat, so the answer is B.", "It is not a cat\nAnswer: B", "b. a dog"),
    *("It is B.", "I think B", "Therefore, B.", r"\boxed{\textbf{B}}", '{"answer": "B"}', "### Answer\nB"),
    *(
        "B",
        "b",
        "(b)",
        "B.",
        "B)",
        "[B]",
        "**B**",
        "'B'",
        "Ｂ",
        "B a dog",
        "B. a dog",
        "B. a cat",
        "B: a dog",
        "B - a dog",
        "A dog.",
    ),
    *("The answer is B.", "the answer is b", "Answer: B", "**Answer:** (B)", "Option B", "I choose B", "答案是B"),
    *("The correct option is (B) a dog.", "The answer is B because it barks.", "B is correct.", "The answer is a dog."),
    *("It barks, so the answer is B.", "The answer is B. Note that A is wrong.", "B, because it barks", r"\boxed{B}"),
    *("<answer>B</answer>", "<answer> B. a dog </answer>", "<think>A or C?</think>\n\nB", "A? No.</think>B"),
    *("B. A dog runs and a cat does not.", "B\n\nI saw it bark.", "B. I think so."),
]
WRONG = [
    *("B as well as C", "B is correct and so is C", "B (or c)", "B. a dog or a cat", "B. Sorry, C is the correct one"),
    *("I doubt the answer is B", "The least likely option is B", "A\n" * 2000 + "The", "B, " * 2000 + "C"),
    *("", "A", "C. a bird", "a cat", "Both", "B, C", "A, B", "BC", "B or C", "B/C", "B and D", "(B) or (C)", "A B C D"),
    *("B. a dog\nC. a bird", "B. a dog, C. a bird", "B\nC", "B. Or maybe C.", "B, or C", "B. No wait, it is C."),
    *("B is wrong.", "B. Wrong.", "Not B", "The answer is not B.", "The wrong answer is B.", "B. No, the answer is C."),
    *("I don't think the answer is B.", "<think>B</think>C", "<think>B", "<answer>B</answer><answer>C</answer>"),
    *("The answer is B. The answer is C.", "Bird", "B movies are bad", "a dog or a cat", "not a dog", "B, A"),
]


@pytest.mark.parametrize("reference", REFERENCES)
def test_one_option(reference):
    assert [prediction for prediction in RIGHT if not is_correct(prediction, reference, CHOICES)] == []
    assert [prediction for prediction in WRONG if is_correct(prediction, reference, CHOICES)] == []


@pytest.mark.parametrize(
    ("reference", "question", "right", "wrong"),
    [
        ("A", CHOICES, ["A", "A.", "a cat"], ["A dog", "A line moves.", ")", "A, B, C, D", "The answer is a dog"]),
        ("A, C", CHOICES, ["A,C", "AC", "A and C", "C, A", "(A), (C)"], ["A, D", "A", "A, B, C", "A or C", "A, C, A"]),
        (
            "A, C",
            "What sort of pets, in order to win?" + CHOICES,
            ["C, A", "A. a cat, C. a bird", "Both A and C", "['A', 'C']"],
            [],
        ),
        ("A -> B -> C", CHOICES, ["A, B, C"], ["C -> B -> A"]),
        ("B", "Which? (a) a cat (b) a dog", ["a dog", "(b)"], ["a cat"]),
        ("a > b", "Which?", [], ["b > a"]),
        ("x - y", "Which?", [], ["x + y"]),
        ("10²", "How many?", [], ["102"]),
        ("She leaves and her answer is no", "What?", [], ["He stays and his answer is no"]),
        ("the man's 2 dogs", "What?", ["The man’s two dogs."], ["the man's 3 dogs"]),
        ("AC", CHOICES, ["A, C", "The answers are A and C."], ["AD", "C"]),
        ("B, A, C", CHOICES, ["B A C", "B -> A -> C"], ["B, C, A", "A, B, C"]),
        ("A, B, C", ORDER, ["ABC"], ["A, C, B"]),
        ("B", "What moves?", ["(B)", "The answer is B.", "B. a cat"], ["B, C", "Ball"]),
        (
            "a dog",
            "What?",
            ["A  Dog.", "dog", '"a dog"', "The answer is a dog.", "<answer>dog</answer>"],
            ["a cat", "a"],
        ),
        ("J. Smith", "Who?", ["j. smith"], ["J. Doe", "J"]),
        ("2", "How many?", ["two", "2.", "2.0", "Answer: 2"], ["-2", "2.5", "20", "2 or 3", "12", ".2"]),
        (
            "yes",
            "Is it?",
            ["Yes.", "Yes, it is.", "Yes it is", "Yes\nIt is.", "**Yes**"],
            ["No", "Yes and no", "Yes, no", "yesterday"],
        ),
        (
            "no",
            "Is it?",
            ["No, it is not.", "No - it is not", "No, there is no dog."],
            ["No one knows", "not sure", "No, I mean yes there is", "No. Well, yes."],
        ),
        ("<think>a</think>red", "Why?", ["<think>b</think>\n\nRed.", "red"], ["<think>a</think>blue", "<think>red"]),
    ],
)
def test_other_answers(reference, question, right, wrong):
    assert [prediction for prediction in right if not is_correct(prediction, reference, question)] == []
    assert [prediction for prediction in wrong if is_correct(prediction, reference, question)] == []
