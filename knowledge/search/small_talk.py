"""Matches greetings, thanks and similar phrases, which need no retrieval from messages or documents."""

import re

SMALL_TALK_PATTERN = re.compile(
    r"""(?<![^\W\u3040-\u9fff])(?:
    how(?:'s|'re|\ is|\ are|\ have|\ was)\ (?:it|you|things|life|everything|your\ day)
    (?:\ (?:going|doing|been))?(?:\ today)?|a\ (?:lot|ton|million)|(?:so|very)\ much|
    what'?s\ (?:up|new)|are\ you\ there|long\ time\ no\ see|nice\ to\ meet|never\ ?mind|no\ (?:worries|problem)|
    (?:see|talk\ to|catch)\ (?:you|ya)(?:\ (?:later|soon|tomorrow))?|take\ care|have\ a\ \w+\ (?:day|one|weekend|night)|
    (?:good\ ?)?(?:morning|afternoon|evening|night)|hope\ you(?:'re|\ are)(?:\ doing)?|i(?:'m|\ am)\ back|i\ see|
    makes\ sense|got\ it|will\ do|fair\ enough|sounds|hi+|hiya|he+y+|hello+|howdy|yo|(?:good)?bye|thanks?|thx|ty|cheers|
    appreciated?|welcome|please|sorry|ok(?:ay)?|k+|alright|sure|ye[sp]|yeah|yup|no(?:pe)?|nah|right|exactly|agreed|
    understood|noted|true|indeed|good|great|fine|cool|nice|awesome|perfect|brilliant|excellent|amazing|lovely|best|
    helpful|funny|interesting|wow|o+h+|a+h+|hm+|u+m+|lol|lmao|omg|oops|(?:h[ae]){2,}h?|
    привет\w*|здравствуй\w*|добр\w+\ (?:утро|день|вечер)|спокойной\ ночи|как\ (?:дела|ты|жизнь)|(?:большое\ )?спасибо
    (?:\ большое)?|пока|до\ (?:свидания|завтра)|да|нет|ага|угу|ок(?:ей)?|ладно|хорошо|отлично|понятно|ясно|а?(?:ха){2,}|
    hallo|moin|servus|guten?\ (?:morgen|tag|abend|nacht)|wie\ geht(?:'?s|\ es)|(?:vielen\ )?danke?(?:\ ?schön)?|bitte|
    tschüss?|bis\ (?:später|bald|morgen|dann)|alles\ klar|ja|nein|gut|super|prima|genau|
    hola|buen[oa]s\ (?:días|tardes|noches)|qué\ tal|cómo\ estás|(?:muchas\ )?gracias|adiós|hasta\ luego|vale|sí|
    salut|bon(?:jour|soir|ne\ nuit)|ça\ va|merci(?:\ beaucoup)?|au\ revoir|d'accord|oui|ciao|grazie|olá|obrigad[oa]|
    [你您]好吗?|早上好|早安|晚上好|晚安|谢谢[你您]?|多谢|再见|好的|明白了?|知道了|哈哈+|嗯+|
    こんにちは|こんばんは|(?:おはよう|ありがとう)(?:ございます)?|おやすみ(?:なさい)?
    )(?![^\W\u3040-\u9fff])""",
    re.VERBOSE,
)
