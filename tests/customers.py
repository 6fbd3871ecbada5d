"""What the chat's replies must hold."""

REFERENCE = r"\b[BCDFGHKM][BCDFGHKMPRT23479]{7}\b"

EXPECTED = {
    "m1": ["without peanuts|Chickpea Curry|!Pad Thai|!Satay", "^Yes.|peanuts, egg, soya",
           "without peanuts|!Pad Thai", "Goodbye"],
    "m2": ["Margherita Pizza|!Fish", "10.95", "Lemon Sorbet|!Brownie"],
    "m3": ["Walnut Brownie|Lemon Sorbet|Sticky Toffee", "^Lemon Sorbet|4.75", "^Yes. Lemon Sorbet"],
    "m4": ["^Beef Burger|lower price", "^Fish and Chips|lower number of calories"],
    "m5": ["^Yes.|Chickpea Curry", "medium", "allergens are none", "welcome"],
    "m6": ["Tomato Soup|!Calamari", "I suggest Walnut Brownie", "6.50"],
    "m7": ["^Hello", "no information|!suggest", "no information on “sushi”|!suggest", "24.00"],
    "m8": ["without gluten|!Burger|!Pizza", "I suggest Lamb Vindaloo|!Steak|!Risotto", "basmati|mustard"],
    "c1": ["I suggest Rose Cottage|!Harbour", "120", "Shall I book Rose Cottage (day friday; nights 3)?", "!reference"],
    "c2": ["I suggest Bramble Lodge|2 matches", "^Yes. Bramble Lodge", "I suggest Orchard End"],
    "c3": ["Smugglers Rest|!Driftwood", "^No.|2027-06-30", "01632 960109"],
    "c4": ["Shall I book Puffin Nook (day saturday; nights 2)?",
           "Shall I book Puffin Nook (day saturday; nights 3)?", "no booking"],
    "c5": ["Padstow|240", "240|!Shall", "All right|!Shall"],
    "c6": ["Mill House", "320", "I suggest Bramble Lodge", "^No. Bramble Lodge"],
    "c7": ["can't cancel|01632 960105", "no information", "01632 960105"],
    "c8": ["sleeps 6", "^No.", "^Yes. Seagull Loft", "no information on “wifi”"],
}  # fmt: skip
"""What each reply in the 16 conversations about a menu and some cottages must hold. These labels are model-written."""


def misses(reply, expected):
    """The parts of `expected`, between bars, that a reply fails. `^` marks its start, and `!` what it must not hold."""

    def holds(part):
        if part.startswith("!"):
            return part[1:] not in reply
        return reply.startswith(part[1:]) if part.startswith("^") else part in reply

    return [part for part in map(str.strip, expected.split("|")) if not holds(part)]
