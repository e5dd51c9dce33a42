"""The Makefile's installer looks for packages where pip would."""

from tools.install import pip_settings, uv_variables

LISTING = r""":env:.index-url='https://me:s3cret@mirror.example/simple?a=b'
download.cert='/only/for/downloads.pem'
global.extra-index-url='\nhttps://a.example/simple\nhttps://b.example/simple'
global.find-links='/overridden'
global.index-url='https://overridden.example/simple'
global.progress-bar='off'
install.find-links='/wheels /more-wheels'
"""


def test_pips_settings_reach_uv_in_pips_order_of_precedence():
    assert uv_variables(pip_settings(LISTING)) == uv_variables({}) | {
        "UV_INDEX_URL": "https://me:s3cret@mirror.example/simple?a=b",
        "UV_EXTRA_INDEX_URL": "https://a.example/simple https://b.example/simple",
        "UV_FIND_LINKS": "/wheels,/more-wheels",
    }
