"""The tokens that open a Whisper transcript: the language, the task, and that there are no timestamps."""

from collections.abc import Mapping
from typing import Any

from flaxformer_lite.errors import UserError, argument

_NAMES = (
    "af afrikaans,am amharic,ar arabic,as assamese,az azerbaijani,ba bashkir,be belarusian,bg bulgarian,"
    "bn bengali,bo tibetan,br breton,bs bosnian,ca catalan,ca valencian,cs czech,cy welsh,da danish,"
    "de german,el greek,en english,es castilian,es spanish,et estonian,eu basque,fa persian,fi finnish,"
    "fo faroese,fr french,gl galician,gu gujarati,ha hausa,haw hawaiian,he hebrew,hi hindi,hr croatian,"
    "ht haitian,ht haitian creole,hu hungarian,hy armenian,id indonesian,is icelandic,it italian,"
    "ja japanese,jw javanese,ka georgian,kk kazakh,km khmer,kn kannada,ko korean,la latin,"
    "lb letzeburgesch,lb luxembourgish,ln lingala,lo lao,lt lithuanian,lv latvian,mg malagasy,mi maori,"
    "mk macedonian,ml malayalam,mn mongolian,mr marathi,ms malay,mt maltese,my burmese,my myanmar,"
    "ne nepali,nl dutch,nl flemish,nn nynorsk,no norwegian,oc occitan,pa panjabi,pa punjabi,pl polish,"
    "ps pashto,ps pushto,pt portuguese,ro moldavian,ro moldovan,ro romanian,ru russian,sa sanskrit,"
    "sd sindhi,si sinhala,si sinhalese,sk slovak,sl slovenian,sn shona,so somali,sq albanian,sr serbian,"
    "su sundanese,sv swedish,sw swahili,ta tamil,te telugu,tg tajik,th thai,tk turkmen,tl tagalog,"
    "tr turkish,tt tatar,uk ukrainian,ur urdu,uz uzbek,vi vietnamese,yi yiddish,yo yoruba,yue cantonese,"
    "zh chinese,zh mandarin"
)
_CODES = {name: code for code, _, name in (entry.partition(" ") for entry in _NAMES.split(","))}
"""A tuned model often names its language in English, and none of its files gives the code for that."""


def opening_choices(settings: Mapping[str, Any], language: str | None) -> list[list[int]]:
    """Return the tokens that may stand in each place. The user's `language` overrules the model's own."""
    languages = {code: token for token, code in language_codes(settings).items()}
    tasks, forced = settings.get("task_to_id") or {}, _forced(settings)
    if language is not None and not languages and len(forced) > 1:
        raise UserError(
            f"This model fixes its language and lists no others. Leave out {argument('language')}."
        )
    chosen = settings.get("language") if language is None else language
    if chosen is not None and _code(chosen) not in (languages or ["en"]):
        whose = f"The model's own language, {chosen!r}," if language is None else argument("language")
        raise UserError(f"{whose} must be one of this model's codes: {', '.join(languages or ['en'])}.")
    if (task := settings.get("task", "transcribe")) not in list(tasks or ["transcribe"]):
        raise UserError(
            f"The model's own task, {task!r}, is not in the task_to_id of its generation settings."
        )

    places = [list(languages.values()) if chosen is None else [languages[_code(chosen)]]] if languages else []
    places += [[tasks[task]]] if tasks else []
    places += [[settings["no_timestamps_token_id"]]] if "no_timestamps_token_id" in settings else []
    if languages and (chosen is not None or "task" in settings):
        return places  # As in transformers, these replace the older forced_decoder_ids.
    for place, token in enumerate(forced):
        if token is None and place >= len(places):
            raise UserError("This model's forced_decoder_ids leave a token open, and it lists no choices.")
        if token is not None:
            places[place : place + 1] = [[token]]
    return places


def language_codes(settings: Mapping[str, Any]) -> dict[int, str]:
    """Return the code of each language's token. A model for English alone has none."""
    return {token: _code(name) for name, token in (settings.get("lang_to_id") or {}).items()}


def _code(language: Any) -> str:
    name = str(language).lower().strip("<|>")
    return _CODES.get(name, name)


def _forced(settings: Mapping[str, Any]) -> list[int | None]:
    pairs = settings.get("forced_decoder_ids") or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and pair[0] == place and isinstance(pair[1], int | None)
        for place, pair in enumerate(pairs, 1)
    ):
        raise UserError(f"This model's forced_decoder_ids, {pairs}, are not [place, token] from place 1 on.")
    return [token for _, token in pairs]
