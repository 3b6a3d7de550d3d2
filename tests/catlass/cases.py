"""A small case of every CATLASS example, ragged wherever the example allows."""

from cubesim import catlass

SMALL = {
    number: arguments
    for numbers, arguments in (
        ((0, 3, 4, 6, 9, 12, 13, 14, 15, 20, 22, 25, 26, 27, 28, 30, 34, 37, 42, 43, 44, 46, 52, 64), "19 37 531"),
        ((1, 45), "2 5 7 33"),
        ((2, 5, 7, 8, 10, 11, 47, 60), "6 13 9 11"),
        ((16,), "2 3,17 5,4 300,9"),
        ((17, 18), "37 600"),
        ((19,), "2 1,2 128,141 2 4 128 bf16"),
        ((21,), "5 32 48"),
        ((24,), "2 19 4 5 6 21 2 3 2 1 2 1 2 1 2 1 1 0 bfloat16"),
        ((29, 53, 54), "9 7 71 1 0"),
        ((31, 32, 51), "5 131 135"),
        ((33, 56), "2 6 7 19 21 3 2 1 0 2 1 2 1 1 2"),
        ((38,), "3 16 64 1"),
        ((41,), "5 19 72 --trans-a --bias"),
        ((48,), "3 13 9 11 1"),
        ((49,), "2 5 131 4 2 128 0 1 0 bf16"),
        ((50,), "1 9 127"),
        ((55,), "2 6 9 71 1 float8_e5m2 0"),
        ((57,), "--shape '5 7 33' --x1_quant_mode per_tensor --x2_quant_mode per_channel"),
        ((59,), "9 7 71 0 1"),
        ((62,), "2 128 128 128 0"),
        ((102, 103), "19 37 531 1 0"),
    )
    for number in numbers
}
WITH_FILES = (19, 24, 29, 32, 38, 41, 49, 53, 54, 55, 57, 59, 62)
NAMES = [example.name for example in catlass.examples()]


def small(example):
    return SMALL[catlass.get_example(example).number]
