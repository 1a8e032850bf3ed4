import json
import random
import re
from collections import Counter

import pytest

from benchmarks.media import make_video, run_ffmpeg, write_srt
from vqa_pipe.pipeline import extract, open_store
from vqa_pipe.pipeline.core import limits
from vqa_pipe.pipeline.core.errors import InputError
from vqa_pipe.pipeline.core.records import Cue
from vqa_pipe.pipeline.core.text_files import read_text_file
from vqa_pipe.pipeline.datasets import scan
from vqa_pipe.pipeline.datasets.captions import read_cues
from vqa_pipe.pipeline.datasets.manifest import load_manifest
from vqa_pipe.pipeline.datasets.tracks import read_track
from vqa_pipe.pipeline.text.subtitle_formats import read_subtitles
from vqa_pipe.pipeline.text.subtitles import parse_subtitles, strip_markup


def cues(text, **options):
    return [(c.start_seconds, c.end_seconds, c.text) for c in parse_subtitles(text, "a.srt", **options).cues]


def test_real_files_give_their_listed_cues(shared):
    table = re.findall(
        r"^\| (\S+\.(?:srt|vtt|ass)) \|.*\| (\d+) \|[^|]*\|$", (shared / "media/SOURCES.md").read_text(), re.M
    )
    found = {name: cues(read_text_file(shared / "media/subtitles" / name)) for name, _ in table}
    assert len(found) == 31
    assert {name: len(found[name]) for name in found} == {name: int(count) for name, count in table}
    for name, parsed in found.items():
        for _, _, text in parsed:
            assert not re.search(r"</?(i|b|u|c|v|font)\b|\\[Nn]|\{|&\w+;|-->|NOTE", text), (name, text)
    assert found["plain.srt"] == found["bom.srt"] == found["utf16le.srt"] == found["utf16be.srt"]
    assert found["plain.ass"] == found["utf16le.ass"]
    assert found["cp1252_crlf.srt"] == found["elephants_dream_sv.vtt"]
    assert found["blank_line_in_cue.srt"] == found["elephants_dream_sv.vtt"][:8]


LINES = [
    "My fiancée is here with the others.",
    "Where is the café?",
    "It’s 5 o’clock",
    "a < b & c",
    "null",
    "- Who? - Me.",
    "NOTEworthy",
]


def write_any_form(draw, wanted):
    kind = draw.choice(["srt", "srt", "vtt", "ass"])
    mark, hours = ("," if kind == "srt" and draw.random() < 0.7 else "."), kind == "ass" or draw.random() < 0.7

    def stamp(seconds):
        ms = round(seconds * 1000)
        fraction = f"{ms % 1000 // 10:02}" if kind == "ass" else f"{ms % 1000:03}"
        return (
            ("00:" if hours else "")
            + f"{ms // 60000:02}:{ms // 1000 % 60:02}"
            + (mark + fraction if ms % 1000 or draw.random() < 0.5 else "")
        )

    out = {
        "srt": [""] * draw.randrange(3),
        "vtt": ["WEBVTT", ""],
        "ass": ["[Events]", "Format: Start, End, Name, Text"],
    }[kind]
    numbering = draw.choice(["counted", "none", "same"])
    for number, (start, end, lines) in enumerate(draw.sample(wanted, len(wanted)), 1):
        if kind == "ass":
            out.append(f"Dialogue: {stamp(start)},{stamp(end)},Ann,{{\\i1}}" + "\\N".join(lines))
            continue
        if kind == "vtt" and draw.random() < 0.3:
            out += ["NOTE not spoken", "nor this", ""]
        if numbering != "none":
            out.append("1" if numbering == "same" else f"cue-{number}" if kind == "vtt" else str(number))
        out.append(f"{stamp(start)} --> {stamp(end)}" + draw.choice(["", " X1:10 X2:90 Y1:5 Y2:9", " align:start"]))
        for line in lines:
            line = line.replace("&", "&amp;").replace("<", "&lt;") if kind == "vtt" else line
            out.append(draw.choice(["{}", "<i>{}</i>", '<font color="#fff">{}', "{{\\an8}}{}"]).format(line))
            out += [""] * (kind == "srt" and draw.random() < 0.2)
        out += [""] * draw.randint(1, 2)
    return (
        draw.choice(["\n", "\r\n", "\r"])
        .join(out)
        .encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]))
    )


def test_cues_written_in_any_form_read_back(tmp_path):
    for seed in range(300):
        draw = random.Random(seed)
        starts = sorted(draw.sample(range(0, 6000, 25), 8))
        wanted = [
            (start / 100, (start + draw.randrange(25, 400, 25)) / 100, draw.sample(LINES, draw.randint(1, 2)))
            for start in starts
        ]
        (tmp_path / "a.srt").write_bytes(write_any_form(draw, wanted))
        assert cues(read_text_file(tmp_path / "a.srt")) == [(a, b, " ".join(lines)) for a, b, lines in wanted], seed


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1251", "Привет, как у тебя дела сегодня?"),
        ("shift_jis", "こんにちは、今日は元気ですか"),
        ("gbk", "你好，我们今天去哪里吃饭"),
        ("cp1250", "Dzień dobry, proszę się nie śmiać"),
        ("cp1252", "It’s the café where we met, voilà"),
    ],
)
def test_other_encodings(tmp_path, encoding, text):
    (tmp_path / "a.srt").write_bytes(f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n".encode(encoding))
    assert read_cues(tmp_path / "a.srt", load_manifest("folder"), Counter())[0].text == text


def test_a_given_encoding_settles_it(tmp_path):
    (tmp_path / "a.srt").write_bytes("1\n00:00:01,000 --> 00:00:02,000\nč\n".encode("cp1250"))
    assert read_cues(tmp_path / "a.srt", load_manifest("folder", subtitle_encoding="cp1250"), Counter())[0].text == "č"
    with pytest.raises(InputError, match="not utf-8 text"):
        read_cues(tmp_path / "a.srt", load_manifest("folder", subtitle_encoding="utf-8"), Counter())


def test_short_fractions():
    assert cues("00:00:56,98 --> 00:00:57,5\nx", whole_milliseconds=True) == [(56.098, 57.005, "x")]
    assert cues("00:00:56,98 --> 00:00:57,500\nx") == [(56.098, 57.5, "x")]
    assert cues("00:00:56,98 --> 00:00:57,50\nx") == [(56.98, 57.5, "x")]
    assert cues("-00:00:02,345 --> 00:00:01,000\nx") == [(-2.345, 1.0, "x")]


def test_spoken_numbers_are_words_and_cue_numbers_are_not():
    text = (
        "1\n00:01,000 --> 00:02,000\n2\n\n2\n00:03,000 --> 00:04,000\nIn\n1984\n\n"
        "00:05,000 --> 00:06,000\nGo\n3\n00:07,000 --> 00:08,000\n10:30:15 it is\n"
    )
    assert [text for _, _, text in cues(text)] == ["2", "In 1984", "Go", "10:30:15 it is"]


def test_unreadable_blocks_are_named_and_never_joined_to_a_neighbour():
    blocks = [
        "1\n00:01,000 --> 00:02,000\none",
        "2\nno times",
        "3\n00:15:*****9 --> 00:15:02,000\nbroken",
        "4\n00:09,000 --> 00:08,000\nbackwards",
        "5\n00:10,000 --> 00:11,000\nfive",
    ]
    found = parse_subtitles("\n\n".join(blocks), "a.srt")
    assert [cue.text for cue in found.cues] == ["one", "five"]
    assert [message.partition(":")[0] for message in found.unreadable] == [
        "a.srt, line 5",
        "a.srt, line 9",
        "a.srt, line 13",
    ]


def test_a_file_with_no_cues():
    assert cues("") == cues("WEBVTT\n\n") == []
    with pytest.raises(InputError, match=r"a.srt holds no cues"):
        cues("<html>Not found</html>")


def test_rolling_captions_give_each_line_once():
    rolling = [
        (0, 2, " \nwe<00:00:00.500><c> begin</c>"),
        (2, 2.01, "we begin\n "),
        (2.01, 4, "we begin\nand<00:00:02.500><c> go on</c>"),
        (4, 4.01, "and go on\n "),
        (4.01, 6, "and go on\nto the end"),
    ]
    text = "WEBVTT\nKind: captions\n\n" + "".join(
        f"00:{a:06.3f} --> 00:{b:06.3f} align:start\n{t}\n\n" for a, b, t in rolling
    )
    assert cues(text) == [(0, 2, "we begin"), (2.01, 4, "and go on"), (4.01, 6, "to the end")]
    assert (
        len(cues("00:01,000 --> 00:02,000\nNo!\n\n00:02,000 --> 00:03,000\nNo!\n\n00:03,000 --> 00:04,000\nNo!")) == 3
    )


def test_markup():
    assert strip_markup("<v.loud Ann>Smith's</i>  <sighs> &lt;b&gt; R&D{\\an8}<br>x") == "Smith's <sighs> <b> R&D x"


def test_ass_drawings_and_comments_are_not_words():
    assert cues(
        "[Events]\nFormat: Start, End, Text\nDialogue: 0:00:01.00,0:00:02.00,a{note}{\\p1}m 0 0{\\c&H0&}l 5 5{\\p0}b"
    ) == [(1, 2, "ab")]


def test_limits():
    with pytest.raises(InputError, match="500,000 lines"):
        cues("\n" * (limits.SUBTITLE_LINES + 1))
    with pytest.raises(InputError, match=r"line 1: .*limit"):
        cues("00:01,000 --> 00:02,000\n" + "x" * (limits.SENTENCE_CHARACTERS + 1))
    with pytest.raises(InputError, match="limit is 50,000"):
        cues("00:01,000 --> 00:02,000\nx\n\n" * (limits.SLOTS_PER_CLIP + 1))


@pytest.mark.parametrize("name, codec", [("a.mkv", "srt"), ("a.mkv", "ass"), ("-a:%d.mp4", "mov_text")])
def test_tracks_inside_a_video(tmp_path, name, codec):
    video = make_video(tmp_path / "plain.mp4")
    english, swedish = (
        write_srt(tmp_path / "en.srt", [(0.5, 1, "<i>Hello</i>")]),
        write_srt(tmp_path / "sv.srt", [(1, 1.5, "Hallå")]),
    )
    tags = "-map 0 -map 1 -map 2 -metadata:s:s:0 language=eng -metadata:s:s:1 language=swe -c:v copy".split()
    run_ffmpeg("-i", video, "-i", english, "-i", swedish, *tags, "-c:s", codec, f"file:{tmp_path / name}")
    assert read_track(tmp_path / name, "en").cues == [Cue(0.5, 1, "Hello")]
    assert read_track(tmp_path / name, "swe").cues == [Cue(1, 1.5, "Hallå")]
    assert read_track(video, None) is None
    with pytest.raises(InputError, match="--subtitle-language"):
        read_track(tmp_path / name, None)


def test_a_track_is_read_once_and_needs_no_program(tmp_path, tiny, monkeypatch):
    video, text = make_video(tmp_path / "plain.mp4"), write_srt(tmp_path / "en.srt", [(0.5, 1, "a, b\nc")])
    (tmp_path / "v").mkdir()
    run_ffmpeg("-i", video, "-i", text, "-c", "copy", "-output_ts_offset", 5, tmp_path / "v/a.mkv")
    monkeypatch.setenv("PATH", "")
    options = {"root": tmp_path / "v", "out": tmp_path / "s", "sampling": "midpoints"} | tiny
    extract("folder", **options)
    clip = open_store(tmp_path / "s").clip("a.mkv")
    assert (clip.captions, clip.frame_indices.tolist()) == (["a, b c"], [7])
    with monkeypatch.context() as patch:
        patch.setattr("av.open", None)
        assert extract("folder", **options).reused == 1
    write_srt(text, [(0.5, 1, "other words")])
    run_ffmpeg("-i", video, "-i", text, "-c", "copy", tmp_path / "v/a.mkv")
    extract("folder", **options)
    assert open_store(tmp_path / "s").clip("a.mkv").captions == ["other words"]


TTML = '<?xml version="1.0"?>\n<tt xmlns="http://www.w3.org/ns/ttml"><body><div>{}</div></body></tt>'
OTHER_FORMATS = {
    "a.sbv": "0:00:01.000,0:00:02.500\nthe kettle\nboils\n\n0:00:03.000,0:00:04.000\ntea, then\n",
    "a.en.ttml": TTML.format(
        '<p begin="1s" dur="1500ms">the <span>kettle</span><br/>boils</p>'
        '<p begin="00:00:03.000" end="00:00:04.000">tea, then</p>'
    ),
    "a.sub": "{10}{25}{y:i}the kettle|boils\n{30}{40}tea, then\n",
    "a.fr.sub": "{1}{1}20.000\n{20}{50}the kettle|boils\n{60}{80}tea, then\n",
    "a.json": json.dumps(
        {
            "text": "",
            "segments": [
                {"start": 1, "end": 2.5, "text": " the kettle boils"},
                {"start": 3, "end": 4, "text": "tea, then"},
            ],
        }
    ),
    "a.en-Qx7Lm2Rt9_p.vtt": "WEBVTT\n\n00:01.000 --> 00:02.500\nthe kettle boils\n\n"
    "00:03.000 --> 00:04.000\ntea, then\n",
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
@pytest.mark.parametrize("encoding, line_end", [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_other_formats_and_names(tmp_path, name, encoding, line_end):
    make_video(tmp_path / "a.mp4", rate=10)
    (tmp_path / "a.info.json").write_text('{"title": "not subtitles"}')
    (tmp_path / name).write_text(OTHER_FORMATS[name], encoding, newline=line_end)
    dataset = scan(tmp_path, load_manifest("folder", sampling="midpoints"))
    assert dataset.clips[0].cues == (Cue(1, 2.5, "the kettle boils"), Cue(3, 4, "tea, then"))
    assert (dataset.passed_over, dataset.notes) == ({}, {})


def test_what_a_library_cannot_read_is_named():
    for text in (TTML.format('<p begin="10t" end="20t">x</p>'), TTML.format('<div><p end="1s">x</p></div>'), "{1}{9}x"):
        with pytest.raises(InputError, match="convert it to SubRip"):
            read_subtitles(text, "a", lambda: None)
    found = read_subtitles("{10}{20}x\n{30}{}y", "a", lambda: 10)
    assert (len(found.cues), len(found.unreadable)) == (1, 1)


def test_joined_segments_and_headers_alone():
    head = "WEBVTT\nX-TIMESTAMP-MAP=MPEGTS:0,LOCAL:00:00:00.000\n\n"
    one, two, three = (f"00:0{t}.000 --> 00:0{t + 2}.000\n{text}\n" for t, text in ((1, "a"), (3, "b"), (5, "b")))
    assert cues(f"{head}{one}\n{two}\n{head}\ufeff{head}{two}{head}{three}") == [(1, 3, "a"), (3, 5, "b"), (5, 7, "b")]
    assert (
        cues(head)
        == cues("WEBVTT\nKind: captions\nLanguage: en\n")
        == cues("[Script Info]\nTitle: x\n[Events]\n")
        == []
    )


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_roll_up_captions_of_any_height(tmp_path, rows):
    lines = ["one", "two", "three", "no", "four", "no", "five"]
    shown = [(n, n + 0.999, "\n".join(lines[max(0, n - rows + 1) : n + 1])) for n in range(len(lines))]
    assert [text for _, _, text in cues(write_srt(tmp_path / "a.srt", shown).read_text())] == lines


@pytest.mark.parametrize("mark", ["<u>{}</u>", '<font color="#00ff00">{}</font>', "<b>{}</b>"])
def test_a_sentence_whose_words_light_up_is_one_cue(tmp_path, mark):
    words = ["the", "kettle", "boils"]
    shown = [(n, n + 1, " ".join(mark.format(w) if k == n else w for k, w in enumerate(words))) for n in range(4)]
    repeated = [(n, n + 1, mark.format("No!")) for n in (4, 5)]
    assert cues(write_srt(tmp_path / "a.srt", shown + repeated).read_text()) == [
        (0, 4, "the kettle boils"),
        (4, 5, "No!"),
        (5, 6, "No!"),
    ]


@pytest.mark.parametrize(
    "encoding, line",
    [
        ("cp1252", "très"),
        ("cp1252", "Señor"),
        ("cp1252", "£5"),
        ("cp1250", "Dvořák"),
        ("cp1250", "Łódź"),
        ("cp1251", "да"),
    ],
)
@pytest.mark.parametrize("english_lines", [0, 200])
def test_a_few_accented_letters_are_read_rightly_or_asked_about(tmp_path, encoding, line, english_lines):
    path = write_srt(tmp_path / "a.srt", [(0, 1, line), *[(1, 2, "I think that we should go home.")] * english_lines])
    assert read_cues(path, load_manifest("folder", subtitle_encoding=encoding), Counter())[0].text == line  # as UTF-8
    path.write_bytes(path.read_text().encode(encoding))
    try:
        assert read_cues(path, load_manifest("folder"), Counter())[0].text == line
    except InputError as error:
        assert re.search("could be .* or .*--subtitle-encoding", str(error))
    assert read_cues(path, load_manifest("folder", subtitle_encoding=encoding), Counter())[0].text == line
