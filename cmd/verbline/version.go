package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"strings"

	"github.com/verbline/verbline/internal/wire"
)

const versionSynopsis = `Usage: verbline version

Prints the version of this build, the commit and Go version that it was built
from, and the highest version of the wire protocol that it speaks.
`

func versionCommand() command {
	return command{"version", "print the version of this build and of its wire protocol", runVersion}
}

func runVersion(args []string, stdout, _ io.Writer) error {
	rest, err := newFlagSet(versionSynopsis).parse(args, stdout)
	if err != nil {
		return err
	}
	if len(rest) > 0 {
		return usageError{errors.New("it takes no arguments")}
	}
	info, ok := debug.ReadBuildInfo()
	if !ok {
		info = new(debug.BuildInfo) // Some build systems record none.
	}
	_, err = io.WriteString(stdout, describeBuild(info))
	return err
}

// describeBuild leaves out the lines that the build has no record of.
func describeBuild(info *debug.BuildInfo) string {
	settings := map[string]string{}
	for _, s := range info.Settings {
		settings[s.Key] = s.Value
	}
	var text strings.Builder
	fmt.Fprintf(&text, "verbline %s\n", cmp.Or(info.Main.Version, "(unknown)"))
	if commit := settings["vcs.revision"]; commit != "" {
		if settings["vcs.modified"] == "true" {
			commit += ", with uncommitted changes"
		}
		fmt.Fprintf(&text, "commit %s\n", commit)
	}
	if info.GoVersion != "" {
		fmt.Fprintf(&text, "built with %s for %s/%s", info.GoVersion, settings["GOOS"], settings["GOARCH"])
		if settings["CGO_ENABLED"] == "0" {
			text.WriteString(", without cgo and so without RDMA")
		}
		text.WriteByte('\n')
	}
	fmt.Fprintf(&text, "wire protocol %d\n", wire.Version)
	return text.String()
}
