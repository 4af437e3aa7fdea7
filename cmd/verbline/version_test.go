package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

var protocolLine = fmt.Sprintf("wire protocol %d\n", wire.Version)

func TestVersionDescribesThisBuild(t *testing.T) {
	for _, line := range []string{"version", "--version"} {
		stdout, stderr := runCommand(t, 0, line)
		require.Empty(t, stderr)
		require.Regexp(t, `^verbline \S+\n`, stdout)
		require.Contains(t, stdout, fmt.Sprintf("built with %s for %s/%s", runtime.Version(), runtime.GOOS, runtime.GOARCH))
		require.Contains(t, stdout, protocolLine)
	}
}

func TestVersionShowsOnlyWhatTheBuildRecorded(t *testing.T) {
	build := func(cgo string, more ...debug.BuildSetting) *debug.BuildInfo {
		return &debug.BuildInfo{GoVersion: "go1.25.0", Main: debug.Module{Version: "v1.2.3"}, Settings: append(more,
			debug.BuildSetting{Key: "GOOS", Value: "linux"},
			debug.BuildSetting{Key: "GOARCH", Value: "arm64"},
			debug.BuildSetting{Key: "CGO_ENABLED", Value: cgo})}
	}
	commit := debug.BuildSetting{Key: "vcs.revision", Value: "abc123"}
	clean := debug.BuildSetting{Key: "vcs.modified", Value: "false"}
	modified := debug.BuildSetting{Key: "vcs.modified", Value: "true"}
	const toolchain = "built with go1.25.0 for linux/arm64"
	for want, info := range map[string]*debug.BuildInfo{
		"verbline (unknown)":            {},
		"verbline v1.2.3\n" + toolchain: build("1"),
		"verbline v1.2.3\n" + toolchain + ", without cgo and so without RDMA":    build("0"),
		"verbline v1.2.3\ncommit abc123\n" + toolchain:                           build("1", commit, clean),
		"verbline v1.2.3\ncommit abc123, with uncommitted changes\n" + toolchain: build("1", commit, modified),
	} {
		require.Equal(t, want+"\n"+protocolLine, describeBuild(info))
	}
}

func TestVersionTakesNoArguments(t *testing.T) {
	stdout, stderr := runCommand(t, 2, "version 1")
	require.Empty(t, stdout)
	require.Equal(t, "verbline version: it takes no arguments\nRun 'verbline help version' for its usage.\n", stderr)
}
