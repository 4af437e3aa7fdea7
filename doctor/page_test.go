package doctor

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/rdma"
)

// These tests keep docs/troubleshooting.md in step with the code.

func readPage(t *testing.T) string {
	page, err := os.ReadFile("../docs/troubleshooting.md")
	require.NoError(t, err)
	return string(page)
}

// rowsUnder returns the cells of the tables under a heading and its subheadings,
// without their titles.
func rowsUnder(t *testing.T, heading string) (rows [][]string) {
	_, section, found := strings.Cut(readPage(t), "\n"+heading+"\n")
	require.True(t, found, "the page has no %q", heading)
	level, _, _ := strings.Cut(heading, " ")
	section = regexp.MustCompile(fmt.Sprintf(`\n#{2,%d} `, len(level))).Split(section, 2)[0]
	for line := range strings.Lines(section) {
		if strings.HasPrefix(line, "|---") {
			rows = rows[:len(rows)-1]
		} else if strings.HasPrefix(line, "| ") {
			rows = append(rows, strings.Split(strings.Trim(line, "| \n"), " | "))
		}
	}
	require.NotEmpty(t, rows)
	return rows
}

func namesUnder(t *testing.T, heading string) (names []string) {
	for _, row := range rowsUnder(t, heading) {
		names = append(names, strings.Trim(row[0], "`"))
	}
	return names
}

// nodes returns every node of a type in a package's source, tests aside.
func nodes[N ast.Node](t *testing.T, pkg string) (found []N) {
	files, err := filepath.Glob("../" + pkg + "/*.go")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, name := range files {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			if n, ok := node.(N); ok {
				found = append(found, n)
			}
		}
	}
	return found
}

// firstString returns the first string literal within node.
func firstString(node ast.Node) string {
	for n := range ast.Preorder(node) {
		if literal, ok := n.(*ast.BasicLit); ok && literal.Kind == token.STRING {
			text, _ := strconv.Unquote(literal.Value)
			return text
		}
	}
	return ""
}

// declared maps the names that a package declares with a prefix to their texts.
func declared(t *testing.T, pkg, prefix string) map[string]string {
	texts := map[string]string{}
	for _, spec := range nodes[*ast.ValueSpec](t, pkg) {
		for i, value := range spec.Values {
			if name := spec.Names[i].Name; strings.HasPrefix(name, prefix) {
				texts[name] = firstString(value)
			}
		}
	}
	return texts
}

// gist is an error's text without the advice that follows a semicolon.
func gist(text string) string {
	text, _, _ = strings.Cut(text, ";")
	return text
}

func TestPageHasEveryExportedError(t *testing.T) {
	page := readPage(t)
	var missing []string
	need := func(text string) {
		if !strings.Contains(page, text) {
			missing = append(missing, text)
		}
	}
	require.NotEmpty(t, declared(t, "rdma", "Err"))
	for _, pkg := range []string{"rdma", "conn", "internal/link/rc", "internal/path", "internal/rma", "internal/engine", "internal/handshake"} {
		public := !strings.HasPrefix(pkg, "internal/")
		for name, text := range declared(t, pkg, "Err") {
			if need(gist(text)); public {
				need("`" + pkg + "." + name + "`")
			}
		}
		for _, spec := range nodes[*ast.TypeSpec](t, pkg) {
			if public && spec.Name.IsExported() && strings.HasSuffix(spec.Name.Name, "Error") {
				need(pkg + "." + spec.Name.Name + "`")
			}
		}
	}
	assert.Empty(t, missing, "add these to docs/troubleshooting.md")
}

func TestPageQuotesOnlyTextsThatTheCodeHas(t *testing.T) {
	var literals []string
	for _, pkg := range []string{"rdma", "conn", "internal/link/rc", "internal/path", "internal/rma", "internal/engine", "internal/handshake", "internal/stream", "internal/message", "internal/verbs", "internal/wire", "internal/size", "internal/card", "internal/pages", "internal/ports"} {
		for _, literal := range nodes[*ast.BasicLit](t, pkg) {
			literals = append(literals, firstString(literal))
		}
	}
	for _, row := range rowsUnder(t, "## Error texts") {
		require.Len(t, row, 3, "a text, its meaning and its remedy")
		quotes := regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(row[0], -1)
		require.NotEmpty(t, quotes, row[0])
		for _, quote := range quotes {
			pattern := regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(quote[1]), "…", ".*"))
			assert.True(t, slices.ContainsFunc(literals, pattern.MatchString), "docs/troubleshooting.md quotes %q, which the code does not say", quote[1])
		}
	}
}

func TestPageHasEveryReason(t *testing.T) {
	listed := map[string]string{}
	for _, row := range rowsUnder(t, "## Reasons for TCP") {
		listed[strings.Trim(row[1], "`")] = strings.Trim(row[0], "`")
	}
	assert.Equal(t, declared(t, "conn", "Reason"), listed)
}

func TestPageHasEveryCompletionStatus(t *testing.T) {
	const lastStatus = 23 // IBV_WC_TM_RNDV_INCOMPLETE
	listed := map[string]string{}
	for _, row := range rowsUnder(t, "## Completion statuses") {
		for status := range strings.SplitSeq(row[0], ", ") {
			listed[status] = row[2]
		}
	}
	said := map[string]string{}
	for status := 1; status <= lastStatus; status++ {
		_, meaning, _ := strings.Cut((&rdma.CompletionError{Status: status}).Error(), "vendor code 0x0: ")
		said[fmt.Sprint("status ", status)] = gist(meaning)
	}
	assert.Equal(t, said, listed)
}

func TestPageHasEveryCheckCauseAndField(t *testing.T) {
	var checks, causes, fields []string
	for _, check := range declared(t, "doctor", "check") {
		checks = append(checks, check)
	}
	assert.ElementsMatch(t, checks, namesUnder(t, "### Checks"))

	for _, call := range nodes[*ast.CallExpr](t, "doctor") {
		if name, ok := call.Fun.(*ast.Ident); ok && name.Name == "newDiagnosis" {
			causes = append(causes, firstString(call))
			assert.Greater(t, len(call.Args), 1, "%s has no remedy", firstString(call))
		}
	}
	assert.ElementsMatch(t, causes, namesUnder(t, "### Causes"))

	for _, object := range []reflect.Type{reflect.TypeFor[Report](), reflect.TypeFor[Finding](), reflect.TypeFor[Remedy]()} {
		for _, field := range reflect.VisibleFields(object) {
			fields = append(fields, strings.TrimSuffix(field.Tag.Get("json"), ",omitempty"))
		}
	}
	assert.ElementsMatch(t, fields, namesUnder(t, "### JSON"))
}
