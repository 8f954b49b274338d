"""The fixed lists of the language: spellings of symbols, names of functions, and units."""

from types import MappingProxyType


def _spellings(table: str) -> MappingProxyType[str, str]:
    """Maps every spelling in a `;`-separated group to the group's first."""
    groups = [group.split() for group in table.split(";")]
    return MappingProxyType({spelling: group[0] for group in groups for spelling in group})


SYMBOLS = _spellings(
    r"""
    \frac \dfrac \tfrac \cfrac \nicefrac \sfrac; \binom \dbinom \tbinom;
    * \cdot \times \ast × · ⋅ ∙ ∗; / \div ÷ ∕ ⁄; - − –; ^ **; , ， 、;
    \pm ± +/-; \mp ∓; < \lt; > \gt; \le \leq \leqslant \leqq ≤ ⩽ <=; \ge \geq \geqslant \geqq ≥ ⩾ >=; \ne \neq ≠;
    \in ∈; \cup ∪; \cap ∩; \setminus \backslash \smallsetminus ∖; \emptyset \varnothing ∅; \infty ∞; \R ℝ;
    \{ \lbrace; \} \rbrace; [ \lbrack; ] \rbrack; \langle ⟨; \rangle ⟩; | \vert \mid; : \colon ∶; ' ′ ’;
    \lfloor ⌊; \rfloor ⌋; \lceil ⌈; \rceil ⌉; ° \degree \textdegree º; % \%; \$ \textdollar; € \euro; £ \pounds;
    or \lor \vee; and \land \wedge; \quad \qquad; \angle ∠; \bar \overline; \vec \overrightarrow; \pi π;
    \alpha α; \beta β; \gamma γ; \delta δ; \epsilon \varepsilon ε; \theta \vartheta θ; \lambda λ; \mu μ; \rho ρ;
    \sigma σ; \tau τ; \phi \varphi φ; \omega ω; \Delta Δ
    """  # noqa: RUF001
)
GREEK = frozenset(
    "\\" + name
    for name in """alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi rho sigma tau phi chi psi omega
    Delta Theta Lambda Phi Psi Omega ell""".split()  # noqa: SIM905
)
TRIGONOMETRY = frozenset({r"\sin", r"\cos", r"\tan", r"\cot", r"\sec", r"\csc"})
LOGARITHMS = frozenset({r"\ln", r"\log"})
FUNCTIONS = (
    TRIGONOMETRY
    | {r"\arc" + name[1:] for name in TRIGONOMETRY}
    | LOGARITHMS
    | {r"\exp", r"\sinh", r"\cosh", r"\tanh", r"\coth", r"\sech", r"\csch", r"\abs"}
)
# What may be typed without a backslash.
PLAIN_NAMES = MappingProxyType(
    {name[1:]: name for name in FUNCTIONS | {r"\pi", r"\theta"}}
    | {"sqrt": "√", "cbrt": "∛", "Pi": r"\pi"}
    | {"inf": r"\infty", "infinity": r"\infty", "Infinity": r"\infty"}
)
# Any other run of two or three letters may be a product.
SHORT_WORDS = frozenset("all any are but dne for if is max min nan no not odd of one per the two up yes".split())  # noqa: SIM905
# The words that may name a value, as in Area = 6. Any other may deny it, as in wrong = 6.
QUANTITIES = frozenset(
    """acceleration amount amplitude angle ans answer area average base center centre circumference coefficient cost
    count degree density depth determinant diameter difference distance domain force frequency height intercept interest
    length limit mass max maximum mean median midpoint min minimum mode number percent percentage perimeter period price
    probability product profit quotient radius range rank rate ratio remainder result revenue slope solution speed sum
    time total value variance velocity vertex volume weight width work""".split()  # noqa: SIM905
)

# A unit's symbols keep their letter case. Its names, which have over three letters, need not.
UNITS = _spellings(
    """
    mm millimeter millimeters millimetre millimetres; cm centimeter centimeters centimetre centimetres;
    dm decimeter decimeters; m meter meters metre metres; km kilometer kilometers kilometre kilometres;
    in inch inches; ft foot feet; yd yds yard yards; mi mile miles; unit units; acre acres; ha hectare hectares;
    mL ml milliliter milliliters millilitre millilitres; L l liter liters litre litres; gal gallon gallons;
    qt quart quarts; pint pints; cup cups; tsp teaspoon teaspoons; tbsp tablespoon tablespoons;
    mg milligram milligrams; g gram grams; kg kilogram kilograms; oz ounce ounces; lb lbs pound pounds; ton tons;
    tonne tonnes; ms millisecond milliseconds; s sec secs second seconds; min mins minute minutes;
    h hr hrs hour hours; day days; week weeks; month months; yr yrs year years; mph; kph; rpm; ordinal;
    ° deg degree degrees; rad radian radians; celsius; fahrenheit; kelvin; % percent;
    \\$ USD dollar dollars; ¢ cent cents; € EUR euro euros; £ GBP; ¥ yen yuan;
    N newton newtons; J joule joules; kJ; cal calorie calories; kcal; W watt watts; kW; kWh; V volt volts;
    amp amps ampere amperes; ohm ohms; Hz hertz; Pa pascal pascals; kPa; atm; psi; mol mole moles
    """
)
CURRENCIES = frozenset({r"\$", "€", "£", "¥"})
# Short units that count as such after a space even outside \text. The others, such as m and mg, are algebra there.
BARE_UNITS = frozenset({"cm", "mm", "km", "kg", "ft", "lb", "lbs", "oz", "mph", "mL", "ml", "deg", "rad", "day", "sq"})
