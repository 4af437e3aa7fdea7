//go:build linux && cgo

package verbs

import (
	"io/fs"
	"math"
	"path"
	"strconv"
	"strings"
)

// readPorts reads a tree like /sys/class/infiniband. The kernel works out the rate there,
// so speeds that are newer than libibverbs come out right.
func readPorts(class fs.FS) []PortSummary {
	word := func(elements ...string) string {
		text, _ := fs.ReadFile(class, path.Join(elements...)) // What cannot be read is unknown.
		first, _, _ := strings.Cut(strings.TrimSpace(string(text)), " ")
		return first
	}
	var ports []PortSummary
	devices, _ := fs.ReadDir(class, ".")
	for _, device := range devices {
		name := device.Name()
		node, err := strconv.Atoi(word(name, "device/numa_node"))
		if err != nil {
			node = -1
		}
		iwarp := word(name, "node_type") == "4:" // That is "4: RNIC".
		entries, _ := fs.ReadDir(class, path.Join(name, "ports"))
		for _, entry := range entries {
			num, err := strconv.Atoi(entry.Name())
			if err != nil {
				continue
			}
			dir := path.Join(name, "ports", entry.Name())
			gbps, _ := strconv.ParseFloat(word(dir, "rate"), 64) // It is like "2.5 Gb/sec (1X SDR)".
			ports = append(ports, PortSummary{
				Device: name, Num: num, Active: word(dir, "state") == "4:", InfiniBand: word(dir, "link_layer") == "InfiniBand",
				IWARP: iwarp, Rate: int64(math.Round(gbps * 1e9)), NUMANode: node,
			})
		}
	}
	return ports
}
