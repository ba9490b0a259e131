r"""The value of an expression such as `(3 + 5) * 7` or `\frac{\sqrt2}{2}`.

Model text is data. `eval` would run whatever it was given, and hang on `9**9**9`, so this small
parser reads the text instead.
"""

import math
import operator
import re
from fractions import Fraction
from random import Random

Value = Fraction | float  # exact, until a root or a letter comes in

MAX_BITS = 1024  # a power that might be larger is not computed
LEVELS = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}  # how tightly each operator binds
POWERS_ONLY = LEVELS["*"]  # nothing but ^ binds more tightly than this level
CLOSING = {"(": ")", "[": "]", "{": "}"}

TOKEN = re.compile(
    r"""
      [0-9]* \.? [0-9]+       # a number
    | \\? [a-z]{3,} | \\pi    # a word or a command, whereas xy is two letters
    | \S                      # any other character
    """,
    re.VERBOSE,
)
LETTER = re.compile(r"[A-Za-z]|\\pi|\\infty[a-z]*")

# What follows the 2 in 2x, 2(1+3) and 2\pi. Braces are not printed, so 5{7} is no product.
FACTOR_START = re.compile(r"[A-Za-z(\[\\]")


def value_of(text: str) -> Value | None:
    """The value of a plain or LaTeX expression, or None if it has no finite, real value."""
    reader = Reader(text)
    try:
        value = reader.expression()
        is_valid = not reader.unread and math.isfinite(value)
    except (ValueError, ArithmeticError, RecursionError):  # malformed, 1/0, too large or too deep
        return None
    return value if is_valid else None


class Reader:
    """Reads tokens from left to right. Each method takes one part, and returns its value."""

    def __init__(self, text: str) -> None:
        self.unread: list[str] = TOKEN.findall(text)[::-1]  # a stack, with the next token on top

    def peek(self) -> str:
        return self.unread[-1] if self.unread else ""

    def take(self) -> str:
        if not self.unread:
            raise ValueError("the expression is cut short")
        return self.unread.pop()

    def expression(self, level: int = 0) -> Value:
        """An operand, then every operation that binds more tightly than `level`.

        In `1 + 2 * 3 - 4`, the right side of + is read at the level of +. So it takes in the *,
        stops at the -, and comes to 6.
        """
        value = self.operand()
        while True:
            is_unwritten_product = FACTOR_START.match(self.peek())
            symbol = "*" if is_unwritten_product else self.peek()
            if LEVELS.get(symbol, 0) <= level:
                return value
            if not is_unwritten_product:
                self.take()

            # Only powers group from the right: 2^3^2 is 2^(3^2), but 8/4/2 is (8/4)/2.
            right = self.expression(POWERS_ONLY if symbol == "^" else LEVELS[symbol])
            value = OPERATIONS[symbol](value, right)

    def operand(self) -> Value:
        """A signed value, an expression in brackets, a fraction, a root, a letter or a number."""
        if self.peek() in ("+", "-"):
            sign = self.sign()
            return sign * self.expression(POWERS_ONLY)  # -2^2 is -4

        token = self.take()
        if token in CLOSING:
            value = self.expression()
            if self.take() != CLOSING[token]:
                raise ValueError("the brackets do not pair up")
            return value

        if token == r"\frac":
            numerator = self.operand()
            denominator = self.operand()
            return numerator / denominator

        if token == r"\sqrt":
            degree = self.operand() if self.peek() == "[" else 2  # \sqrt[3]{8}
            return math.pow(self.operand(), 1 / degree)

        # A letter stands for a fixed, arbitrary number, so 2k+2 and 2+2k agree with no algebra.
        if LETTER.fullmatch(token):
            return Random(token).uniform(1, 2)
        return Fraction(token)

    def sign(self) -> int:
        """A run of pluses and minuses, as 1 or -1."""
        sign = 1
        while self.peek() in ("+", "-"):
            if self.take() == "-":
                sign = -sign
        return sign


def checked_power(base: Value, exponent: Value) -> Value:
    """Judge a power's size before computing it: 9^9^9 has 370 million digits."""
    numerator, denominator = base.as_integer_ratio()
    bits = max(abs(numerator), denominator).bit_length() * exponent
    if bits > MAX_BITS or bits < -MAX_BITS:
        raise OverflowError("the power is too large")

    power = base**exponent
    if isinstance(power, complex):
        raise ValueError("the power is not real")
    return power


OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": checked_power,
}

# A whole number, or any one character that is not + - * /, a bracket or a space.
INGREDIENT = re.compile(r"[0-9]+|[^-+*/()\[\]{} ]")


def ingredients_of(expression: str) -> list[str]:
    """What an expression holds beside the four operations and brackets.

    (3 + 5) * 7   ->  3, 5, 7
    3^5 + 7       ->  3, ^, 5, 7
    """
    expression = expression.replace(r"\frac{", "{")  # a fraction is only a division
    return INGREDIENT.findall(expression)
