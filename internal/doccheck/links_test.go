package doccheck

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	codeBlock   = regexp.MustCompile("(?s)```.*?```")
	localLink   = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

func TestLinksOfTheManualLeadSomewhere(t *testing.T) {
	checked, broken := checkLinks(t, os.DirFS("../.."))
	assert.Greater(t, checked, 100)
	assert.Empty(t, broken)
}

func TestBrokenLinksAreFound(t *testing.T) {
	_, broken := checkLinks(t, fstest.MapFS{
		"README.md": {Data: []byte("[a](docs/a.md#its-config) [b](docs/b.md) [c](docs/a.md#comment)")},
		"docs/a.md": {Data: []byte("## Its `Config`\n```sh\n# comment\n```\n[d](#its-config) [e](../README.md)")},
	})
	assert.Equal(t, []string{"README.md: ](docs/b.md)", "README.md: ](docs/a.md#comment)"}, broken)
}

func checkLinks(t *testing.T, root fs.FS) (checked int, broken []string) {
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		pages, err := fs.Glob(root, pattern)
		require.NoError(t, err)
		for _, page := range pages {
			for _, link := range localLink.FindAllStringSubmatch(prose(t, root, page), -1) {
				target, anchor := page, link[2]
				if link[1] != "" {
					target = path.Join(path.Dir(page), link[1])
				}
				checked++
				if _, err := fs.Stat(root, target); err != nil || anchor != "" && !slices.Contains(anchors(t, root, target), anchor) {
					broken = append(broken, page+": "+link[0])
				}
			}
		}
	}
	return checked, broken
}

func prose(t *testing.T, root fs.FS, page string) string {
	text, err := fs.ReadFile(root, page)
	require.NoError(t, err)
	return codeBlock.ReplaceAllString(string(text), "")
}

// anchors returns the names that GitHub gives a page's headings.
func anchors(t *testing.T, root fs.FS, page string) (names []string) {
	for _, title := range heading.FindAllStringSubmatch(prose(t, root, page), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-"))
	}
	return names
}
