"""--transcribe, with the real Whisper on a synthetic voice whose words and times are known."""

import random
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from distributed import Client, LocalCluster

from benchmarks.media import make_gif, make_video, run_ffmpeg, write_srt
from benchmarks.speaking import RATE, made_up_sentence, make_talk, with_sound, words, words_right
from tests.reference import run, snapshot
from vqa_pipe.pipeline import (
    InputError,
    ask,
    compact,
    export,
    extract,
    info,
    inspect,
    open_store,
    remove,
    train,
    verify,
)
from vqa_pipe.pipeline.core.hub import model_folder
from vqa_pipe.pipeline.media.sound import sound_pieces
from vqa_pipe.pipeline.media.speech import passages, speech_probabilities

WHISPER = "openai/whisper-tiny"
SAID = {"a.mp4": "The teacher opened the window.", "b.mp4": "My brother carried a heavy table."}
FOLDER = {"dataset": "folder", "backbone": "none", "sampling": "midpoints", "transcribe": WHISPER}


@pytest.fixture
def root(tmp_path):
    for name, sentence in SAID.items():
        make_talk(tmp_path / "v" / name, [1, sentence, 1])
    return tmp_path / "v"


def heard(out, clip_id):
    return " ".join(cue.text for cue in open_store(out).clip(clip_id).cues)


def stage_work(result):
    return {stage["stage"]: stage["work_left"] for stage in result.stages if stage["work_left"]}


def test_cues_have_true_times_in_a_long_video(tmp_path):
    draw = random.Random(0)
    script = [step for pause in [2, 1, 45, *[0.7] * 12, 8, 70, 1] for step in (pause, made_up_sentence(draw))]
    said = make_talk(tmp_path / "v/talk.mp4", script)
    extract(**FOLDER, root=tmp_path / "v", out=tmp_path / "s")
    clip = open_store(tmp_path / "s").clip("talk.mp4")
    assert clip.transcribed_by == WHISPER and len(clip.times) == len(clip.cues) >= len(said) - 2
    for start, end, sentence in said:
        text = " ".join(cue.text for cue in clip.cues if cue.start_seconds < (start + end) / 2 < cue.end_seconds)
        assert words_right(sentence, text) >= len(words(sentence)) - 2, (start, sentence, clip.cues)
    for cue in clip.cues:
        assert min(abs(cue.start_seconds - start) for start, _, _ in said) < 0.4, cue
        assert min(abs(cue.end_seconds - end) for _, end, _ in said) < 0.4, cue


def test_speech_without_a_pause_loses_no_words(tmp_path):
    draw = random.Random(1)
    sentences = [made_up_sentence(draw) for _ in range(24)]
    make_talk(tmp_path / "v/talk.mp4", [" and ".join(each.lower()[:-1] for each in sentences)])
    extract(**FOLDER, root=tmp_path / "v", out=tmp_path / "s")
    said, text = " and ".join(sentences), heard(tmp_path / "s", "talk.mp4")
    assert words_right(said, text) > 0.93 * len(words(said)) and len(words(text)) < 1.05 * len(words(said))


def test_the_words_are_those_of_the_librarys_own_decoding(root, tmp_path):
    extract(**FOLDER, root=root, out=tmp_path / "s")
    library = transformers.pipeline("automatic-speech-recognition", WHISPER)
    for name in SAID:
        sound = np.frombuffer(run_ffmpeg("-i", root / name, *"-ac 1 -ar 16000 -f f32le -".split()).stdout, np.float32)
        assert words(heard(tmp_path / "s", name)) == words(library(sound.copy())["text"]) == words(SAID[name])


@pytest.mark.parametrize(
    ("name", "args", "delay"),
    [
        ("late.mkv", "-af asetpts=PTS+5/TB", 5),
        ("gap.mkv", r"-af asetpts=PTS+gte(T\,0.5)*6/TB", 6),
        ("offset.ts", "-output_ts_offset 100 -c:v libx264 -ac 2 -ar 48000", 0),
        ("surround.mkv", "-ac 6 -c:a ac3 -ar 48000", 0),
    ],
)
def test_times_are_those_of_the_container(name, args, delay, tmp_path):
    ((start, end, sentence),) = make_talk(tmp_path / "v" / name, [1, SAID["a.mp4"], 8], args)
    extract(**FOLDER, root=tmp_path / "v", out=tmp_path / "s")
    (cue,) = open_store(tmp_path / "s").clip(name).cues
    assert (cue.start_seconds, cue.end_seconds) == pytest.approx((start + delay, end + delay), abs=0.3)
    assert words(cue.text) == words(sentence)


def test_silence_noise_music_and_no_sound_give_no_cues(tmp_path):
    root, time, generator = tmp_path / "v", np.arange(RATE // 2) / RATE, np.random.default_rng(0)
    notes = 220 * 2 ** (generator.choice([0, 2, 4, 7, 9, 12], (80, 3)) / 12)
    chords = [sum(np.sin(2 * np.pi * k * f * time) / k**2 for f in chord for k in (1, 2, 3)) for chord in notes]
    with_sound(root / "music.mp4", 5000 * np.concatenate([chord * np.exp(-4 * time) for chord in chords]))
    with_sound(root / "silence.mp4", np.zeros(5 * RATE))
    with_sound(root / "noise.mp4", generator.normal(0, 3000, 5 * RATE))
    make_video(root / "mute.mp4")
    make_gif(root / "still.gif")
    result = extract(**FOLDER, root=root, out=tmp_path / "s")
    store = open_store(tmp_path / "s")
    assert (result.ok, result.notes["clips in which no speech was found"]) == (True, 4)
    assert [(store.clip(clip).cues, len(store.clip(clip).times)) for clip in store.clip_ids] == [([], 1)] * 5
    assert stage_work(extract(out=tmp_path / "s")) == {"scan": 5}


def test_the_detector_agrees_with_its_own_package(root):
    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(threads)  # the import changes it
    samples = np.concatenate([piece for _, piece in sound_pieces(str(root / "a.mp4"), lambda: None)])
    expected = load_silero_vad(onnx=True).audio_forward(torch.from_numpy(samples / np.float32(2**15)), 16000)
    np.testing.assert_allclose(speech_probabilities(samples), expected[0], atol=1e-3)


def test_memory_does_not_grow_with_the_sound(root):
    """Twenty minutes are 38 MB of samples."""
    pieces = [piece for _, piece in sound_pieces(str(root / "a.mp4"), lambda: None)]
    repeats = 1200 * 16000 // sum(map(len, pieces))
    speech_probabilities(pieces[0])
    tracemalloc.start()
    spans = sum(len(passage.speech) for passage, _ in passages(0, iter(pieces * repeats)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert spans == repeats and peak < 15e6


def test_only_clips_without_subtitles_are_transcribed_and_each_once(root, tmp_path):
    out = tmp_path / "s"
    shutil.copy(root / "a.mp4", root / "subtitled.mp4")
    write_srt(root / "subtitled.srt", [(0, 1, "Written by hand.")])
    extract(**FOLDER | {"transcribe": None}, root=root, out=out)
    before = snapshot(out)
    planned = extract(out=out, transcribe=WHISPER, dry_run=True)
    assert snapshot(out) == before and (stage_work(planned)["transcribe"], stage_work(planned)["embed"]) == (2, 2)
    assert extract(out=out, transcribe=WHISPER, limit=1).transcribed == 1
    assert extract(out=out).transcribed == 1
    assert (heard(out, "subtitled.mp4"), open_store(out).clip("subtitled.mp4").transcribed_by) == (
        "Written by hand.",
        None,
    )
    assert (info(out)["clips_transcribed"], info(out)["transcripts"]["clips"], open_store(out).streams) == (
        2,
        2,
        ["frames"],
    )

    (root / "subtitled.srt").unlink()
    (root / "b.mp4").rename(root / "c.mp4")
    result = extract(out=out)
    assert (result.transcribed, result.extracted) == (0, 0)
    assert (words(heard(out, "c.mp4")), heard(out, "subtitled.mp4")) == (words(SAID["b.mp4"]), "Written by hand.")
    make_talk(root / "c.mp4", [2, "The driver found a small radio."])
    write_srt(root / "a.srt", [(0, 1, "Now it has subtitles.")])
    assert extract(out=out).transcribed == 1 and "radio" in heard(out, "c.mp4")
    assert (heard(out, "a.mp4"), open_store(out).clip("a.mp4").transcribed_by) == ("Now it has subtitles.", None)


def test_transcripts_are_shown_exported_checked_and_erased(root, tmp_path):
    out = tmp_path / "s"
    for shard in range(2):
        extract(**FOLDER | {"sampling": "uniform"}, root=root, out=out, shard=(shard, 2))
    assert "model-made" in run("info", out)[2]
    inspect(out, "a.mp4", out=tmp_path / "page.html")
    assert "The cues are model-made" in (tmp_path / "page.html").read_text()
    export(out, format="srt", out=tmp_path / "srt")
    assert heard(out, "b.mp4") in (tmp_path / "srt/b.srt").read_text()
    compact(out)

    (part,) = out.glob("streams/_speech/parts-*/*/zarr.json")
    part.write_bytes(part.read_bytes().replace(b"teacher", b"preacher"))
    assert [each["clip"] for each in verify(out).damaged] == ["a.mp4"]
    assert extract(out=out).transcribed == 1 and verify(out).ok
    shutil.rmtree(out / "streams/_speech")
    assert not verify(out).ok and extract(out=out).transcribed == 2 and verify(out).ok

    remove(out, "b.mp4")
    everything = b"".join(snapshot(out).values())
    assert b"teacher" in everything and b"brother" not in everything


def test_a_damaged_sound_track_costs_one_clips_cues(root, tmp_path):
    import av

    with av.open(str(root / "a.mp4")) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(audio=0) if packet.size]
    with open(root / "a.mp4", "r+b") as file:
        for position, size in packets[30:40]:
            file.seek(position)
            file.write(random.Random(position).randbytes(size))
    status, result, messages = run("extract", **FOLDER | {"sampling": "uniform"}, root=root, out=tmp_path / "s")
    assert (status, result["extracted"], result["transcribed"]) == (1, 2, 1)
    assert messages.count("a.mp4: its sound is damaged after 1.") == 1 and heard(tmp_path / "s", "a.mp4") == ""


@pytest.mark.parametrize("lost", [["generation_config.json"], ["vocab.json", "tokenizer.json", "merges.txt"]])
def test_an_incomplete_model_is_refused(lost, root, tmp_path):
    copy = shutil.copytree(model_folder(WHISPER), tmp_path / "copy", ignore=shutil.ignore_patterns(*lost))
    with pytest.raises(InputError, match=r"generation_config|tokenizer"):
        extract(**FOLDER | {"transcribe": copy}, root=root, out=tmp_path / "s")
    assert not (tmp_path / "s").exists()


def test_a_wrong_or_other_model_is_refused(root, tmp_path):
    with pytest.raises(InputError, match="not a Whisper model"):
        extract(**FOLDER | {"transcribe": "facebook/dinov2-small"}, root=root, out=tmp_path / "s")
    assert not (tmp_path / "s").exists()
    extract(**FOLDER, root=root, out=tmp_path / "s")
    copy = shutil.copytree(model_folder(WHISPER), tmp_path / "copy")
    with pytest.raises(InputError, match=f"transcript in .* was made with --transcribe {WHISPER}, not copy"):
        extract(out=tmp_path / "s", transcribe=copy)
    assert extract(out=tmp_path / "s", transcribe=copy, overwrite=True).transcribed == 2
    assert open_store(tmp_path / "s").clip("a.mp4").transcribed_by == "copy"


def test_dask_transcribes_and_mdam_answers_from_speech(root, tmp_path, tiny):
    rows = ["video,question,a0,a1,answer,split"]
    for number, split in enumerate(("train", "val")):
        for answer, name in enumerate(SAID):
            make_talk(root / f"{split}-{name}", [1 + number, SAID[name], 2])
            rows.append(f"{split}-{name},Who is there?,teacher,brother,{answer},{split}")
    (root / "questions.csv").write_text("\n".join(rows))
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        result = extract(**FOLDER | tiny, root=root, out=tmp_path / "s", client=client)
    assert (result.transcribed, result.extracted, words(heard(tmp_path / "s", "a.mp4"))) == (6, 6, words(SAID["a.mp4"]))
    train(tmp_path / "s", out=tmp_path / "run", model="mdam", epochs=1)
    answer = ask(tmp_path / "run", root / "b.mp4", "Who?", options=["teacher", "brother"], weights=tiny["weights"])
    assert words(answer["moments"][0]["caption"]) == words(SAID["b.mp4"])
