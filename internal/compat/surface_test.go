//go:build compat

package compat_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// assertKept asserts that today's build has every fact that list finds in the release's.
func assertKept(t *testing.T, release build, list func(b build) []string) {
	t.Helper()
	released, current := list(release), list(today)
	require.NotEmpty(t, released, "nothing was found in %s", release)
	lost := slices.DeleteFunc(released, func(fact string) bool { return slices.Contains(current, fact) })
	assert.Empty(t, lost, "%s has these, and today's build does not", release)
}

// submatches returns what the pattern's group matches throughout the text.
func submatches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

// commands lists the commands in the build's help.
func (b build) commands(t *testing.T) []string {
	names := submatches(`(?m)^  ([a-z-]+) `, b.run(t, 0, "verbline help"))
	require.NotEmpty(t, names)
	return names
}

// flags lists each name of each flag of a command, and whether it takes a value.
// The help is generated from the definitions, so it cannot show a flag that is gone.
func (b build) flags(t *testing.T, command string) (flags []string) {
	help := b.run(t, 0, "verbline "+command+" --help")
	for _, match := range regexp.MustCompile(`(?m)^  (-[\w-]+(?:, -[\w-]+)*)( \S)?`).FindAllStringSubmatch(help, -1) {
		for name := range strings.SplitSeq(match[1], ", ") {
			if match[2] != "" {
				name += " VALUE"
			}
			flags = append(flags, command+" "+name)
		}
	}
	return flags
}

func TestSurfaceKeepsCommandsAndFlags(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		assertKept(t, release, func(b build) (facts []string) {
			for _, command := range b.commands(t) {
				facts = append(append(facts, command), b.flags(t, command)...)
			}
			return facts
		})
	})
}

func TestSurfaceKeepsMetricsAndTypes(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		for _, kind := range []string{"metric", "json", "member", "constant"} {
			assertKept(t, release, func(b build) []string {
				return submatches(`(?m)^(`+kind+` .*)$`, b.run(t, 0, "surface"))
			})
		}
	})
}

// jsonFields lists the path and type of every value in a JSON text.
func jsonFields(t *testing.T, text string) (fields []string) {
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			for name, member := range value {
				walk(path+"."+name, member)
			}
		case []any:
			for _, element := range value {
				walk(path+"[]", element)
			}
		default:
			fields = append(fields, fmt.Sprintf("%s %T", path, value))
		}
	}
	var document any
	require.NoError(t, json.Unmarshal([]byte(text), &document), text)
	walk("", document)
	return fields
}

// The surface program reads the types. This test shows that the command still prints them.
func TestSurfaceKeepsWhatTheCommandPrints(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		for _, benchmark := range []string{"pingpong", "bw"} {
			line := "verbline " + benchmark + " --mode tcp -m 8:8 -i 2"
			assertKept(t, release, func(b build) []string { return jsonFields(t, b.run(t, 0, line+" --json")) })
			assertKept(t, release, func(b build) []string {
				titles, _, _ := strings.Cut(b.run(t, 0, line+" --csv"), "\n")
				return strings.Split(titles, ",")
			})
		}
		assertKept(t, release, func(b build) []string {
			return jsonFields(t, b.run(t, 1, "verbline doctor --json --device absent0"))
		})
	})
}
