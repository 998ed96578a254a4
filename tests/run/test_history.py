import pytest

from wsseg.training.run.history import HistoryLogger, read_history


def test_new_columns_and_a_second_entry_for_a_step_keep_one_row_for_each_step(tmp_path):
    path = tmp_path / "metrics.csv"
    logger = HistoryLogger(path, [])

    logger.log_metrics({"loss": 1.0}, 1)
    logger.log_metrics({"loss": 0.5}, 2)
    logger.log_metrics({"val/iou/=1+1, é": 7.0}, 2)

    assert path.read_text("utf-8").splitlines() == ['step,loss,"val/iou/=1+1, é"', "1,1.0,", "2,0.5,7.0"]


def test_resuming_drops_later_steps_and_a_torn_line(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes(b"step,loss\r\n10,3\r\n20,2\r\n30,1\r\n4")

    HistoryLogger(path, read_history(path, 20)).log_metrics({"loss": 1.5}, 30)

    assert path.read_text().split() == ["step,loss", "10,3", "20,2", "30,1.5"]


def test_an_edited_table_is_named_and_kept(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("step;loss\n10;3\n")

    with pytest.raises(ValueError, match=r"metrics\.csv has been changed"):
        read_history(path, 20)
