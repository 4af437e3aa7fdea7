package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/verbline/verbline/bench"
)

// A curve is the rows of one pass. It is never empty.
type curve []bench.Row

func (c curve) name() string {
	if c[0].API == bench.Verbs {
		return "Raw verbs"
	}
	for _, row := range c {
		if row.Transport != c[0].Transport {
			return "RDMA and TCP"
		}
	}
	return strings.ToUpper(c[0].Transport)
}

// quantity names what a benchmark's first column holds.
func quantity(b bench.Benchmark) string {
	switch {
	case b.Bandwidth:
		return "Bandwidth (MB/s)"
	case b.Collective:
		return "Avg Latency (us)"
	}
	return "Latency (us)"
}

// mean returns the value of a row's first column.
func mean(row bench.Row) float64 { return cmp.Or(row.Latency, row.Bandwidth) }

type column struct {
	title    string
	decimals int
	value    float64
}

func columns(o *options, row bench.Row) []column {
	all := []column{{quantity(o.benchmark), 2, mean(row)}}
	if o.benchmark.Name == "rate" {
		all = append(all, column{"Messages/s", 2, row.MessageRate})
	}
	if o.benchmark.Bandwidth {
		all = append(all, column{"Median (MB/s)", 2, row.MedianBandwidth}, column{"p99 (MB/s)", 2, row.P99Bandwidth})
	} else {
		all = append(all, column{"Median (us)", 2, row.MedianLatency}, column{"p99 (us)", 2, row.P99Latency})
	}
	if o.counters {
		all = append(all, column{"Iterations", 0, float64(row.Iterations)},
			column{"Eager", 0, float64(row.EagerTransfers)}, column{"Rendezvous", 0, float64(row.RendezvousTransfers)})
		if onMessages(row) {
			all = append(all, column{"Direct", 0, float64(row.DirectTransfers)},
				column{"One-sided", 0, float64(row.OneSidedTransfers)}, column{"Bytes copied", 0, float64(row.BytesCopied)})
		}
		if o.config.SharedMemory {
			all = append(all, column{"Shared", 0, float64(row.SharedMemoryTransfers)})
		}
		all = append(all, column{"Credit stalls", 0, float64(row.CreditStalls)}, column{"Allocations", 0, float64(row.Allocations)})
	}
	return all
}

func onMessages(row bench.Row) bool { return row.API == bench.Messages || row.API == bench.Buffers }

// writeLine lays out a row, or the titles above it, as the OSU benchmarks do.
func writeLine(line *strings.Builder, size int, columns []column, titles bool) {
	if titles {
		fmt.Fprintf(line, "%-10s", "# Size")
	} else {
		fmt.Fprintf(line, "%-10d", size)
	}
	for i, c := range columns {
		width := max(len(c.title)+2, 12)
		if i == 0 {
			width = 17
		}
		if titles {
			fmt.Fprintf(line, " %*s", width, c.title)
		} else {
			fmt.Fprintf(line, " %*.*f", width, c.decimals, c.value)
		}
	}
	if titles {
		line.WriteByte('\n')
	}
}

func tablePrinter(o *options, w io.Writer) printer {
	var heading string // This is the transport that the header named.
	return func(row bench.Row, first bool) error {
		var out strings.Builder
		if first {
			if heading != "" {
				out.WriteByte('\n')
			}
			heading = row.Transport
			writeHeader(&out, o.benchmark, row)
			writeLine(&out, 0, columns(o, row), true)
		}
		writeLine(&out, row.Size, columns(o, row), false)
		if row.Failover {
			out.WriteString("  # failover to TCP" + fallbackNote(row))
		} else if row.Transport != heading {
			out.WriteString("  # on " + strings.ToUpper(row.Transport))
		} else if row.Rails > 0 {
			fmt.Fprintf(&out, "  # on %d rails", row.Rails)
		}
		_, err := fmt.Fprintln(w, out.String())
		return err
	}
}

func writeHeader(w io.Writer, b bench.Benchmark, row bench.Row) {
	fmt.Fprintf(w, "# verbline %s: %s\n", b.Name, b.Summary)
	path := fmt.Sprintf("device %s, port %d, GID %s, %s, MTU %d", row.Device, row.Port, cmp.Or(row.GID, "none"), row.Protocol, row.MTU)
	switch {
	case row.API == bench.Verbs:
		fmt.Fprintf(w, "# Transport: RDMA by raw verbs, %s\n", path)
	case row.Transport == "rdma":
		fmt.Fprintf(w, "# Transport: RDMA, %s\n", path)
	case row.Transport == "shm":
		fmt.Fprintln(w, "# Transport: shared memory")
	case row.Transport == "rdma+shm":
		fmt.Fprintln(w, "# Transport: shared memory within each host, and RDMA between them")
	case row.Device != "":
		fmt.Fprintf(w, "# Transport: RDMA, %s; and in part TCP%s\n", path, fallbackNote(row))
	default:
		fmt.Fprintf(w, "# Transport: TCP%s\n", fallbackNote(row))
	}
	if row.SharedMemoryFallback != "" {
		fmt.Fprintf(w, "# No shared memory with the listener: %s\n", row.SharedMemoryFallback)
	}
	if onMessages(row) {
		fmt.Fprintf(w, "# API: %s\n", row.API)
	}
	if b.Bandwidth {
		fmt.Fprintf(w, "# Window: %d, connections: %d\n", row.Window, row.Connections)
	}
	if row.Scattered {
		fmt.Fprintln(w, "# Pieces: scattered")
	} else if b.Batched {
		fmt.Fprintln(w, "# Pieces: in order")
	}
	if b.Collective {
		fmt.Fprintf(w, "# Ranks: %d\n", row.Ranks)
	}
	if row.Checked {
		fmt.Fprintln(w, "# Every byte is checked, within the times shown")
	}
}

// fallbackNote says why a row is on TCP, in one line so that the table stays easy to parse.
func fallbackNote(row bench.Row) string {
	if row.Fallback == "" {
		return ""
	}
	return " (" + strings.ReplaceAll(row.Fallback, "\n", "; ") + ")"
}

// sharingNote says why a row that asked for shared memory has none.
func sharingNote(row bench.Row) string {
	if row.SharedMemoryFallback == "" {
		return ""
	}
	return ", with no shared memory (" + row.SharedMemoryFallback + ")"
}

// printComparison sets the curves side by side, with the first as a ratio to each other.
func printComparison(w io.Writer, b bench.Benchmark, curves []curve) error {
	var out strings.Builder
	fmt.Fprintf(&out, "\n# verbline %s: %s, side by side\n", b.Name, quantity(b))
	for i, row := range curves[0] {
		var all []column
		for _, c := range curves {
			all = append(all, column{c.name(), 2, mean(c[i])})
		}
		for _, c := range curves[1:] {
			all = append(all, column{curves[0].name() + " / " + c.name(), 3, mean(row) / mean(c[i])})
		}
		if i == 0 {
			writeLine(&out, 0, all, true)
		}
		writeLine(&out, row.Size, all, false)
		out.WriteByte('\n')
	}
	_, err := io.WriteString(w, out.String())
	return err
}
