import runpy


def test_the_support_page_is_current(pytestconfig):
    script = runpy.run_path(str(pytestconfig.rootpath / "docs" / "update_support.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert "| bfloat16 | yes | yes | from sm_80 |" in page
    assert page == script["updated"](page), "run: python docs/update_support.py"
