package doccheck

import (
	"go/ast"
	"go/doc"
	"go/parser"
	"go/token"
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

func TestPublicPackagesAreDocumented(t *testing.T) {
	checked, problems := check(t, os.DirFS("../.."))
	assert.Subset(t, checked, []string{"bench", "conn", "doctor", "eager", "metrics", "rdma", "rendezvous"})
	assert.Empty(t, strings.Join(problems, "\n"))
}

func TestEachKindOfProblemIsFound(t *testing.T) {
	const internal = "package secret\n"
	const public = `// Package p is built on [secret.Engine].
package p

import (
	"errors"

	renamed "example.com/internal/secret"
)

// A comment on the group does not explain each error.
var (
	ErrBare     = errors.New("")
	ErrFragment = errors.New("") // or was released
	ErrGood     = errHidden      // ErrGood has a sentence.

	errHidden = renamed.ErrHidden
)

// Limit gives its source away.
const Limit = renamed.Limit

// T keeps a secret. It is no package's name at the end of a sentence.
type T struct {
	Bare     int
	Fragment int // in bytes
	Good     int // Good has a sentence.
	hidden   renamed.Engine
}

// M hides its body.
func (T) M(renamed.Engine) { renamed.Run() }

// F is like secret.Run.
func F() {}
`
	_, problems := check(t, fstest.MapFS{
		"internal/secret/secret.go": {Data: []byte(internal)},
		"p/p.go":                    {Data: []byte(public)},
	})
	assert.ElementsMatch(t, []string{
		"p: a comment names secret.Engine",
		"p: a comment names secret.Run",
		"p: a declaration names renamed.Limit",
		"p: a declaration names renamed.Engine",
		"p: ErrBare needs a whole sentence",
		"p: ErrFragment needs a whole sentence",
		"p: field Bare needs a whole sentence",
		"p: field Fragment needs a whole sentence",
	}, problems)
}

// check returns the directories of the public packages under root, and what is wrong
// with their documentation.
func check(t *testing.T, root fs.FS) (checked, problems []string) {
	fset := token.NewFileSet()
	packages := parseAll(t, fset, root)
	var internalNames []string
	for dir, files := range packages {
		if isInternal(dir) {
			internalNames = append(internalNames, files[0].Name.Name)
		}
	}
	require.NotEmpty(t, internalNames)
	mention := regexp.MustCompile(`\b(` + strings.Join(internalNames, "|") + `)\.[A-Z]\w*`)

	for dir, files := range packages {
		if isInternal(dir) || files[0].Name.Name == "main" {
			continue
		}
		c := checker{mention: mention, imported: internalImports(files)}
		// This drops the unexported declarations and fields, and the bodies of functions.
		pkg, err := doc.NewFromFiles(fset, files, dir)
		require.NoError(t, err)
		c.checkPackage(pkg)
		checked = append(checked, dir)
		for _, problem := range c.problems {
			problems = append(problems, dir+": "+problem)
		}
	}
	slices.Sort(problems)
	return checked, problems
}

// parseAll returns the files of each directory, for every platform, without tests.
func parseAll(t *testing.T, fset *token.FileSet, root fs.FS) map[string][]*ast.File {
	packages := map[string][]*ast.File{}
	require.NoError(t, fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (strings.HasPrefix(entry.Name(), ".") || entry.Name() == "testdata"):
			return fs.SkipDir
		case !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go"):
			return nil
		}
		source, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(fset, name, source, parser.ParseComments)
		packages[path.Dir(name)] = append(packages[path.Dir(name)], file)
		return err
	}))
	return packages
}

func isInternal(importPath string) bool {
	return slices.Contains(strings.Split(importPath, "/"), "internal")
}

// internalImports returns the names under which the files import internal packages.
func internalImports(files []*ast.File) (names []string) {
	for _, file := range files {
		for _, spec := range file.Imports {
			importPath := strings.Trim(spec.Path.Value, `"`)
			switch {
			case !isInternal(importPath):
			case spec.Name != nil:
				names = append(names, spec.Name.Name)
			default:
				names = append(names, path.Base(importPath))
			}
		}
	}
	return names
}

// A checker collects the problems of one package.
type checker struct {
	mention  *regexp.Regexp // It matches a name from any internal package, in prose.
	imported []string
	problems []string
}

func (c *checker) checkPackage(pkg *doc.Package) {
	c.checkComment(pkg.Doc)
	values, funcs := slices.Concat(pkg.Consts, pkg.Vars), pkg.Funcs
	for _, typ := range pkg.Types {
		c.checkDeclaration(typ.Doc, typ.Decl)
		values, funcs = slices.Concat(values, typ.Consts, typ.Vars), slices.Concat(funcs, typ.Funcs, typ.Methods)
	}
	for _, f := range funcs {
		c.checkDeclaration(f.Doc, f.Decl)
	}
	for _, value := range values {
		c.checkDeclaration(value.Doc, value.Decl)
		c.checkErrors(value)
	}
}

func (c *checker) checkComment(text string) {
	for _, name := range c.mention.FindAllString(text, -1) {
		c.problems = append(c.problems, "a comment names "+name)
	}
}

func (c *checker) checkDeclaration(comment string, decl ast.Node) {
	c.checkComment(comment)
	for node := range ast.Preorder(decl) {
		switch node := node.(type) {
		case *ast.CommentGroup:
			c.checkComment(node.Text())
		case *ast.SelectorExpr:
			if pkg, ok := node.X.(*ast.Ident); ok && slices.Contains(c.imported, pkg.Name) {
				c.problems = append(c.problems, "a declaration names "+pkg.Name+"."+node.Sel.Name)
			}
		case *ast.StructType:
			c.checkFields(node)
		}
	}
}

func (c *checker) checkFields(s *ast.StructType) {
	for _, field := range s.Fields.List {
		for _, name := range field.Names {
			c.needSentence("field "+name.Name, field.Doc.Text(), field.Comment.Text())
		}
	}
}

func (c *checker) checkErrors(value *doc.Value) {
	for _, spec := range value.Decl.Specs {
		spec := spec.(*ast.ValueSpec)
		comments := []string{spec.Doc.Text(), spec.Comment.Text()}
		if len(value.Names) == 1 {
			comments = append(comments, value.Doc)
		}
		for _, name := range spec.Names {
			if strings.HasPrefix(name.Name, "Err") {
				c.needSentence(name.Name, comments...)
			}
		}
	}
}

var sentence = regexp.MustCompile(`(?s)^[A-Z].*\.\n$`)

func (c *checker) needSentence(subject string, comments ...string) {
	if !slices.ContainsFunc(comments, sentence.MatchString) {
		c.problems = append(c.problems, subject+" needs a whole sentence")
	}
}
