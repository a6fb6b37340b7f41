"""What a user does in the inspector."""

from perdure.testing import Call

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def confirm(page, name):
    """Presses a button that asks first, and gives its question."""
    with page.expect_event("dialog") as asked:
        press(page, name)
    return asked.value.message


def tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def text_file(name, text):
    return {"name": name, "mimeType": "text/plain", "buffer": text.encode()}


def come_back(page):
    """Returns to the tab, which then reads at once what no event has told it of."""
    page.evaluate("dispatchEvent(new Event('visibilitychange'))")
