import java.io.FileOutputStream;
import loci.common.DebugTools;
import loci.formats.ImageReader;
import loci.formats.MetadataTools;
import loci.formats.meta.IMetadata;

/** Prints the pixel size and each level's layout as Bio-Formats sees them, and saves each level's bytes. */
public class Reopen {
    public static void main(String[] paths) throws Exception {
        DebugTools.setRootLevel("OFF");
        for (String path : paths) {
            IMetadata metadata = MetadataTools.createOMEXMLMetadata();
            try (ImageReader reader = new ImageReader()) {
                reader.setMetadataStore(metadata);
                reader.setFlattenedResolutions(false);
                reader.setId(path);
                for (int level = 0; level < reader.getResolutionCount(); level++) {
                    reader.setResolution(level);
                    try (FileOutputStream out = new FileOutputStream(path + "." + level + ".raw")) {
                        out.write(reader.openBytes(0));
                    }
                    System.out.println(String.join("\t", path, reader.getFormat(),
                        "" + metadata.getPixelsPhysicalSizeX(0).value(), "" + reader.getSizeX(),
                        "" + reader.getSizeY(), "" + reader.isInterleaved()));
                }
            }
        }
    }
}
